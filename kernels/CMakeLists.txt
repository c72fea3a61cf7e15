thresher_library(kernels
  candidates.cc coding.cc cpu_backend.cc cpu_scan.cc cpu_share.cc cpu_sum.cc cpu_sweep.cc
  host_array.cc mean.cc merge.cc norms.cc scores.cc selection.cc simd_passes.cc thread_pool.cc
  top.cc)
# For `omp simd`, which needs no library, and so that a choice between floats needs no branch. At
# -O3, GCC makes several copies of each loop, which only take space.
set_source_files_properties(cpu_share.cc cpu_sweep.cc PROPERTIES
  COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math;$<$<CONFIG:Release>:-O2>"
  SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(thresher_kernels PUBLIC thresher::common PRIVATE hwy::hwy Threads::Threads)
if(THRESHER_FUZZ)
  # Each instruction set is slow to compile there, and a run uses only one.
  target_compile_definitions(thresher_kernels PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3)")
else()
  # These are large, so old CPUs get the plain code in place of a copy of their own.
  set_source_files_properties(simd_passes.cc PROPERTIES
    COMPILE_DEFINITIONS HWY_DISABLED_TARGETS=HWY_SSSE3)
  set_source_files_properties(cpu_share.cc cpu_sweep.cc PROPERTIES
    COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")
endif()

add_library(thresher_reference STATIC EXCLUDE_FROM_ALL reference.cc)
target_link_libraries(thresher_reference PUBLIC thresher_internal thresher::kernels)

if(THRESHER_HAS_CUDA)
  thresher_library(cuda
    cuda/backend.cc cuda/device.cc cuda/offloader.cc cuda/pick_maker.cc cuda/piece_table.cc
    cuda/runtime.cc cuda/scanner.cc cuda/stream.cc cuda/summer.cc cuda/workspace.cc
    cuda/commit.cu cuda/gather.cu cuda/picks.cu cuda/scan.cu cuda/sums.cu cuda/sweep.cu
    cuda/totals.cu)
  # The static runtime loads the driver on first use, so programs start without one.
  target_link_libraries(thresher_cuda PRIVATE CUDA::cudart_static thresher::kernels)
  set(flags --fmad=false -Xfatbin=-compress-all
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  # A seventh less code for the GPUs. Not with CUDA 12, whose first drivers cannot unpack it.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    list(APPEND flags --compress-mode=size)
  endif()
  if(THRESHER_WERROR)
    list(APPEND flags -Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  target_compile_options(thresher_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  # Left to aim at more blocks on a multiprocessor, ptxas spills registers in CUB's kernel.
  set_source_files_properties(cuda/totals.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--minnctapersm=1)
else()
  thresher_library(cuda cuda/absent.cc)
endif()
target_link_libraries(thresher_cuda PUBLIC thresher::common)
