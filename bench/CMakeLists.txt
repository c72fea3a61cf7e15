find_package(benchmark CONFIG REQUIRED)

function(thresher_benchmark name)
  add_executable(${name}_bench ${name}.cc)
  target_link_libraries(${name}_bench PRIVATE thresher_internal ${ARGN})
endfunction()

thresher_benchmark(kernels thresher::kernels benchmark::benchmark_main)
target_sources(kernels_bench PRIVATE floor.cc)
target_link_libraries(kernels_bench PRIVATE hwy::hwy)
thresher_benchmark(density thresher::server mlp)
if(THRESHER_HAS_CUDA)
  thresher_benchmark(gpu thresher::cuda thresher::kernels thresher::server thresher::worker
    CUDA::cudart_static)
endif()
thresher_benchmark(memory thresher::server thresher::worker)
