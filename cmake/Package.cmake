# What find_package(thresher) reads.
include(CMakePackageConfigHelpers)
set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/thresher)
configure_package_config_file(cmake/thresherConfig.cmake.in thresherConfig.cmake
  INSTALL_DESTINATION ${destination})
write_basic_package_version_file(thresherConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT thresherTargets NAMESPACE thresher:: DESTINATION ${destination}
  COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/thresherConfig.cmake
  ${PROJECT_BINARY_DIR}/thresherConfigVersion.cmake DESTINATION ${destination}
  COMPONENT development)
install(FILES LICENSE TYPE DOC COMPONENT runtime)
