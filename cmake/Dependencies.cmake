# What the libraries need. thresherConfig.cmake.in finds the same for their users.
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(cppzmq CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
