set(generated ${PROJECT_BINARY_DIR}/generated)
set(sources)
foreach(name roster wire state hub)
  set(outputs ${generated}/proto/${name}.pb.cc ${generated}/proto/${name}.pb.h)
  add_custom_command(OUTPUT ${outputs}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated} proto/${name}.proto
    DEPENDS roster.proto wire.proto ${name}.proto)
  list(APPEND sources ${outputs})
endforeach()

thresher_library(proto ${sources})
target_compile_options(thresher_proto PRIVATE -w)
target_link_libraries(thresher_proto PUBLIC protobuf::libprotobuf-lite)
