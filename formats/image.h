// PNG, JPEG and BMP files.
#pragma once

#include <filesystem>
#include <span>

#include "graph/dims.h"

namespace trestle {

/// Whether the name ends as such a file's does.
bool hasImageEnding(const std::filesystem::path& path);

/// C:H:W, upright, where C is 1 for grey or 3 for colour.
Dims imageShape(const std::filesystem::path& path);

/// Writes the picture, upright and stretched to `shape`, as C:H:W bytes. C is 1 for grey or 3 for colour,
/// both on a white ground, or 4 to keep the opacity. The shape 1:1:N takes a picture of N values as it is.
void readImage(const std::filesystem::path& path, const Dims& shape, std::span<std::byte> out);

}  // namespace trestle
