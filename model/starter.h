// A first model for someone's data.
#pragma once

#include <filesystem>
#include <string>

namespace trestle {

/// The text of a commented INI file, to be saved as `file`, that trains on a folder of images, a table, a
/// .npy or idx array, or text. `labels` is a table's column or an array's file; if empty, the usual one is
/// taken.
std::string starterModel(const std::filesystem::path& data, const std::string& labels,
                         const std::filesystem::path& file);

}  // namespace trestle
