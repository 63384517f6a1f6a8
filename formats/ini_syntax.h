#pragma once

#include <filesystem>

#include "formats/description.h"

namespace trestle {

/// The sections of one file as written, with no backbone spliced. `folder` goes into every Origin.
Description readIniSections(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace trestle
