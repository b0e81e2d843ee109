# The tables of operations and fields are those of the Python binding, and the first calls are the
# selftest's, so a new operation is fuzzed at once. Only the checks are instrumented.
find_package(Python 3.10 REQUIRED)
set(native ${PROJECT_SOURCE_DIR}/src/python/native)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/hipkv/*.h)
add_custom_command(OUTPUT layouts.cpp
    COMMAND ${Python_EXECUTABLE} ${native}/read_headers.py layouts.cpp ${headers}
    DEPENDS ${native}/read_headers.py ${headers} VERBATIM)

add_executable(hipkv_fuzz arguments.cpp queries.cpp reach.cpp layouts.cpp)
file(GLOB selftest_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/tool/selftest/*.c)
list(FILTER selftest_sources EXCLUDE REGEX /main.c$)
hipkv_add_sources(hipkv_fuzz ${selftest_sources} ${reference_sources})
target_include_directories(hipkv_fuzz PRIVATE ${native})
target_link_libraries(hipkv_fuzz PRIVATE hipkv_static)
target_link_options(hipkv_fuzz PRIVATE
    -fsanitize=fuzzer,address,undefined LINKER:--wrap=hk_begin,--wrap=hk_platform_launch)
set_target_properties(hipkv_fuzz PROPERTIES
    OUTPUT_NAME hipkv-fuzz RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINKER_LANGUAGE C)

set(checks ${library_sources})
list(FILTER checks INCLUDE REGEX "\\.c$")
set_source_files_properties(${checks} TARGET_DIRECTORY hipkv_static PROPERTIES COMPILE_OPTIONS
    "-O1;-g;-fsanitize=fuzzer-no-link,address,undefined;-fno-sanitize-recover=all")
