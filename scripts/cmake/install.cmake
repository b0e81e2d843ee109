# The components runtime, development and tool. Every installed path is relative to another, so the
# tree can be moved, and `cmake --install --prefix` works.
include(CMakePackageConfigHelpers)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hipkv)

install(TARGETS hipkv EXPORT hipkv-shared
    LIBRARY COMPONENT runtime NAMELINK_COMPONENT development)
install(TARGETS hipkv_static EXPORT hipkv-static ARCHIVE COMPONENT development)
install(DIRECTORY include/hipkv TYPE INCLUDE COMPONENT development)
install(DIRECTORY docs/examples TYPE DOC COMPONENT development
    PATTERN *.py EXCLUDE PATTERN engines EXCLUDE PATTERN models EXCLUDE
    PATTERN __pycache__ EXCLUDE)

foreach(linkage shared static)
    install(EXPORT hipkv-${linkage} NAMESPACE hipkv:: DESTINATION ${config_dir}
        COMPONENT development)
endforeach()
configure_file(scripts/cmake/hipkv-config.cmake.in hipkv-config.cmake @ONLY)
write_basic_package_version_file(hipkv-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/hipkv-config.cmake
    ${PROJECT_BINARY_DIR}/hipkv-config-version.cmake DESTINATION ${config_dir} COMPONENT development)

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(scripts/cmake/hipkv.pc.in hipkv.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/hipkv.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
    COMPONENT development)

if(HIPKV_BUILD_TOOL)
    file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(hipkv_tool PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
    install(TARGETS hipkv_tool RUNTIME COMPONENT tool)
    install(FILES docs/hipkv.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 COMPONENT tool)
endif()
