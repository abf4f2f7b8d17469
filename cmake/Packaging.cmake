# `cmake --install`, the Debian package of the target `package`, and the source archive of
# `package_source`. examples/CMakeLists.txt adds the programs.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(destination ${CMAKE_INSTALL_DATADIR}/cmake/zeropar)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/zeroparConfig.cmake.in zeroparConfig.cmake
                              INSTALL_DESTINATION ${destination} PATH_VARS CMAKE_INSTALL_INCLUDEDIR
                              NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(zeroparConfigVersion.cmake COMPATIBILITY SameMajorVersion
                                 ARCH_INDEPENDENT)

install(DIRECTORY include/zeropar TYPE INCLUDE)
install(DIRECTORY cmake/cudnn cmake/precompiled DESTINATION ${destination})
install(FILES cmake/Cudnn.cmake cmake/requirements-cudnn.txt DESTINATION ${destination})
install(FILES cmake/Library.cmake cmake/Nvidia.cmake ${PROJECT_BINARY_DIR}/zeroparConfig.cmake
              ${PROJECT_BINARY_DIR}/zeroparConfigVersion.cmake DESTINATION ${destination})
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)  # The manual links to the examples.

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The zeropar project")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
      "The C++ headers and the CMake package, with zeropar-train, zeropar-plan, zeropar-tokens and zeropar-chat.
The last two need Python's transformers and jinja2, which pip installs.")
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS python3)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS  # for building against the headers
      "g++, cmake, libdnnl-dev, libboost-json-dev | libboost-json1.81-dev, libxxhash-dev")
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_PACKAGE_FILE_NAME zeropar-${PROJECT_VERSION})
  set(CPACK_VERBATIM_VARIABLES ON)
  # CPack matches whole paths, and the checkout itself may lie in a folder named build.
  string(REGEX REPLACE "[][+.*()^$?|]" "\\\\\\0" root ${PROJECT_SOURCE_DIR})
  set(CPACK_SOURCE_IGNORE_FILES "^${root}/(build[^/]*|\\.git|\\.venv[^/]*|\\.[a-z_]*cache)(/|$)"
      /__pycache__/)
  string(REGEX REPLACE "[][+.*()^$?|]" "\\\\\\0" binaries ${PROJECT_BINARY_DIR})
  cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${PROJECT_SOURCE_DIR} holds_the_sources)
  if(NOT holds_the_sources)
    list(APPEND CPACK_SOURCE_IGNORE_FILES "^${binaries}(/|$)")
  endif()
  include(CPack)
endif()
