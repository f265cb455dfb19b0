hr_room(quant SOURCES types.c grids.c kv.c unpack_small.c unpack_k.c unpack_grid.c unpack_mlx.c encode.c
        USES hr_base)

# hr_encoder(ISA FLAGS): the encoder for one instruction set.
function(hr_encoder isa)
  add_library(hr_encode_${isa} OBJECT encode/rows.c)
  target_link_libraries(hr_encode_${isa} PRIVATE hr_base)
  target_compile_definitions(hr_encode_${isa} PRIVATE HR_ENCODER=hr_encode_${isa})
  target_compile_options(hr_encode_${isa} PRIVATE ${ARGN})
  target_sources(hr_quant PRIVATE $<TARGET_OBJECTS:hr_encode_${isa}>)
endfunction()

hr_encoder(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  hr_encoder(avx2 -mavx2 -mf16c)
  hr_encoder(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
