execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
  bindings/arrays.cc bindings/client.cc bindings/follower.cc bindings/interrupts.cc
  bindings/module.cc bindings/recipe.cc bindings/records.cc bindings/replica.cc)
get_target_property(nanobind_library _core LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -w)
target_compile_definitions(_core PRIVATE THRESHER_HAS_CUDA=$<BOOL:${THRESHER_HAS_CUDA}>)
target_link_libraries(_core PRIVATE
  thresher_internal thresher_cli thresher::server thresher::worker)
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS _core DESTINATION thresher COMPONENT python EXCLUDE_FROM_ALL)
if(THRESHER_CONDA)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
    COMMAND bash \"${CMAKE_CURRENT_SOURCE_DIR}/bundle.sh\" \"${THRESHER_CONDA}\"
      \"$<TARGET_FILE:_core>\" \"\${CMAKE_INSTALL_PREFIX}/thresher/$<TARGET_FILE_NAME:_core>\")"
    COMPONENT python EXCLUDE_FROM_ALL)
endif()

# With this directory on PYTHONPATH, the package can be imported without installing it.
set(package ${CMAKE_CURRENT_BINARY_DIR}/thresher)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/thresher thresher/*)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/thresher/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
