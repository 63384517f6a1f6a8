#pragma once

// The release; a test holds it to the one in meson.build.
#define TRESTLE_VERSION "0.1.0"
