# An object that defines MakeCudaBackend takes the place of the library's own.
thresher_test(cuda_absent LABEL logic
  SOURCES absent_test.cc ${PROJECT_SOURCE_DIR}/kernels/cuda/absent.cc)

if(NOT THRESHER_HAS_CUDA)
  add_test(NAME cuda COMMAND ${CMAKE_COMMAND} -E echo "this build has no CUDA back end")
  set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION "no CUDA" LABELS gpu)
  return()
endif()

add_library(cuda_suite OBJECT client_test.cc device_memory.cc)
target_link_libraries(cuda_suite PUBLIC test_support CUDA::toolkit)
set(suites cuda_suite backend_suite)

# The same tests twice: on a GPU, and with the same sources built for the host.
thresher_test(gpu LABEL gpu LIBRARIES ${suites} CUDA::cudart_static SOURCES gpu_subject.cc)
thresher_test(cuda_host LABEL emulated LIBRARIES ${suites}
  SOURCES emulated_runtime.cc emulated_test.cc host_passes.cc)
target_compile_definitions(cuda_host_test PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
# Thrust's host system picks an overload by binding a reference to a null pointer.
set_source_files_properties(host_passes.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=null)
find_path(CCCL_INCLUDE_DIR thrust/sort.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl REQUIRED)
target_include_directories(cuda_host_test SYSTEM PRIVATE ${CCCL_INCLUDE_DIR})

thresher_test(cuda_real LABEL logic LIBRARIES CUDA::cudart_static SOURCES real_runtime_test.cc)
