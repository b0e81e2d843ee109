find_package(PkgConfig REQUIRED)
pkg_check_modules(criterion REQUIRED IMPORTED_TARGET criterion)

add_executable(hipkv_tests)
file(GLOB test_sources CONFIGURE_DEPENDS *.c core/*.c ops/*.c runtime/*.c target/*.c)
hipkv_add_sources(hipkv_tests ${test_sources})
target_include_directories(hipkv_tests PRIVATE .)
target_link_libraries(hipkv_tests PRIVATE hipkv_reference PkgConfig::criterion)
set_target_properties(hipkv_tests PROPERTIES
    OUTPUT_NAME hipkv-tests RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} BUILD_RPATH_USE_ORIGIN ON)
