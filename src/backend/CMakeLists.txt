hr_room(backend
  SOURCES pass.c tap.c state.c cpu/attention.c cpu/cpu.c cpu/delta.c cpu/draft.c cpu/experts.c cpu/kernels.c
          cpu/product.c cpu/rowwise.c cpu/route.c cpu/scalar.c
          cpu/heads.c cpu/page.c cpu/indexer.c cpu/sparse.c cpu/streams.c
          cpu/towers/frames.c cpu/towers/grid.c cpu/towers/linear.c cpu/towers/ops.c
  USES hr_store)
add_subdirectory(cuda)

# hr_kernels(NAME ISA_FOLDER SOURCES FLAGS): kernels built against the isa.h in cpu/ISA_FOLDER.
function(hr_kernels name isa sources)
  add_library(hr_${name} OBJECT ${sources})
  target_include_directories(hr_${name} PRIVATE cpu/${isa})
  target_link_libraries(hr_${name} PRIVATE hr_quant)
  # Kernels view the same bytes as several types.
  target_compile_options(hr_${name} PRIVATE -fno-strict-aliasing ${ARGN})
  target_sources(hr_backend PRIVATE $<TARGET_OBJECTS:hr_${name}>)
endfunction()

set(simd attention.c delta.c product_float.c product_grid.c product_k.c product_mlx.c
         product_small.c rows.c sparse.c strips.c tile.c)
list(TRANSFORM simd PREPEND cpu/simd/)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
  hr_kernels(avx2 avx2 "${simd}" ${avx2})
  hr_kernels(avx512 avx512 "${simd}" ${avx512})
  hr_kernels(amx avx512 cpu/amx/product.c ${avx512} -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  hr_kernels(neon neon "${simd}" -march=armv8.2-a+dotprod)
endif()
