#pragma once

// CHANGELOG.md says what each version has changed. CMake reads the three numbers from here.

#define ZEROPAR_VERSION_MAJOR 1
#define ZEROPAR_VERSION_MINOR 1
#define ZEROPAR_VERSION_PATCH 0

/// The version as one number, for `#if`. Version 1.2.3 is 10203.
#define ZEROPAR_VERSION \
  ((ZEROPAR_VERSION_MAJOR * 10000) + (ZEROPAR_VERSION_MINOR * 100) + ZEROPAR_VERSION_PATCH)
