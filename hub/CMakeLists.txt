# The program holds the page's files.
set(page ${CMAKE_CURRENT_SOURCE_DIR}/page)
file(READ ${page}/index.html page_html)
file(READ ${page}/page.js page_script)
file(READ ${page}/page.css page_style)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${page}/index.html ${page}/page.js ${page}/page.css)
configure_file(page_files.h.in ${PROJECT_BINARY_DIR}/generated/hub/page_files.h @ONLY)

add_library(thresher_hub STATIC
  chronicle.cc hub.cc job_json.cc
  keeper/job_disk.cc keeper/journal.cc keeper/keeper.cc keeper/kept_job.cc keeper/kept_state.cc)
target_link_libraries(thresher_hub
  PUBLIC thresher_internal thresher::kernels thresher::server thresher::worker
         nlohmann_json::nlohmann_json
  PRIVATE ZLIB::ZLIB)
