# hipkv._native, with the library linked in. The build folder's python/ is an importable package.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
    OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/hipkv/*.h)
set(generator ${CMAKE_CURRENT_SOURCE_DIR}/native/read_headers.py)
add_custom_command(OUTPUT layouts.cpp
    COMMAND ${Python_EXECUTABLE} ${generator} layouts.cpp ${headers}
    DEPENDS ${generator} ${headers} VERBATIM)

nanobind_add_module(hipkv_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
    native/arrays.cpp native/call.cpp native/module.cpp layouts.cpp)
target_include_directories(hipkv_python PRIVATE native)
target_compile_options(hipkv_python PRIVATE ${hipkv_warnings} -O2)
target_link_libraries(hipkv_python PRIVATE hipkv_static)
target_link_options(hipkv_python PRIVATE LINKER:--exclude-libs,ALL)
set(package ${PROJECT_BINARY_DIR}/python/hipkv)
set_target_properties(hipkv_python PROPERTIES
    OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
install(TARGETS hipkv_python LIBRARY DESTINATION hipkv COMPONENT python EXCLUDE_FROM_ALL)
# The command finds the shared library beside itself. That holds the same objects as the module.
if(HIPKV_BUILD_TOOL)
    install(PROGRAMS $<TARGET_FILE:hipkv_tool> DESTINATION hipkv/bin COMPONENT python EXCLUDE_FROM_ALL)
    install(FILES $<TARGET_FILE:hipkv> RENAME $<TARGET_SONAME_FILE_NAME:hipkv> DESTINATION hipkv/bin
        COMPONENT python EXCLUDE_FROM_ALL)
endif()

file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS hipkv/*.py hipkv/compat hipkv/engines)
foreach(module IN LISTS modules)
    get_filename_component(name ${module} NAME)
    file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()
