hr_room(backend
  SOURCES pass.c state.c cpu/attention.c cpu/cpu.c cpu/delta.c cpu/experts.c cpu/kernels.c
          cpu/product.c cpu/scalar.c
  USES hr_store)

# The vector kernels are written once, and compiled for each instruction set with its own isa.h.
function(hr_instruction_set name)
  set(sources attention.c delta.c product_float.c product_grid.c product_k.c product_mlx.c
              product_small.c rows.c tile.c)
  list(TRANSFORM sources PREPEND cpu/simd/)
  add_library(hr_${name} OBJECT ${sources})
  target_include_directories(hr_${name} PRIVATE cpu/${name})
  target_link_libraries(hr_${name} PRIVATE hr_quant)
  # Kernels view the same bytes as several types.
  target_compile_options(hr_${name} PRIVATE -fno-strict-aliasing ${ARGN})
  target_sources(hr_backend PRIVATE $<TARGET_OBJECTS:hr_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  hr_instruction_set(avx2 ${avx2})
  hr_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  hr_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
