thresher_library(kernels cpu_backend.cc cpu_scan.cc mean.cc simd_passes.cc thread_pool.cc top.cc)
target_link_libraries(thresher_kernels PUBLIC thresher::common PRIVATE hwy::hwy Threads::Threads)

add_library(thresher_reference STATIC EXCLUDE_FROM_ALL reference.cc)
target_link_libraries(thresher_reference PUBLIC thresher_internal thresher::kernels)
