# The CUDA back end is part of hr_backend: for real, on tests/emulator, or as a note of its absence.
set(host answer.c card.c courier.c cuda.c pass.c queue.c sweep.c weights.c)
set(kernels tensors.cu few_experts.cu vectors.cu attention.cu chunks.cu delta.cu draft.cu flash.cu
            flash_few.cu mail.cu many_experts.cu products.cu route.cu rowwise.cu sift.cu sparse.cu
            streams.cu towers.cu)

if(HEADRACE_CUDA STREQUAL "emulated")
  set(emulator ${PROJECT_SOURCE_DIR}/tests/emulator)
  add_library(hr_cuda OBJECT ${host} ${kernels} ${emulator}/fibres.cpp ${emulator}/runtime.cpp)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  target_include_directories(hr_cuda PRIVATE ${emulator})
  # A card faults on a misaligned access.
  target_compile_options(hr_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1;-Wall;-Wno-unknown-pragmas;\
-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error>")
  target_link_libraries(hr_backend PUBLIC stdc++)
elseif(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.8 REQUIRED)
  add_library(hr_cuda OBJECT ${host} ${kernels})
  target_include_directories(hr_cuda PRIVATE ptx)
  target_include_directories(hr_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  # Nothing may need the C++ library. The runtime is static, and looks for a driver only when asked.
  target_compile_options(hr_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;\
-Xcompiler=-Wall,-Wextra,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics,-fno-strict-aliasing>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${HEADRACE_WERROR}>>:--Werror=all-warnings>")
  get_target_property(runtime CUDA::cudart_static IMPORTED_LOCATION)
  target_link_libraries(hr_backend PUBLIC ${runtime} ${CMAKE_DL_LIBS} rt)
  set_property(GLOBAL PROPERTY HR_CUDA_RUNTIME ${runtime})
else()
  add_library(hr_cuda OBJECT absent.c)
endif()
target_link_libraries(hr_cuda PRIVATE hr_store)
target_sources(hr_backend PRIVATE $<TARGET_OBJECTS:hr_cuda>)
