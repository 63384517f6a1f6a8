// Model files in nntrainer's INI dialect.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "formats/description.h"

namespace trestle {

/// Ends the refusal of a model in another framework's format.
inline constexpr const char* noForeignModels =
    "Trestle does not run tflite or nnstreamer models. Convert the model to ONNX, and give that file as "
    "backbone = FILE.onnx";

/// Whether a lower-case section name is one of those that do not describe a layer.
bool isReservedSection(std::string_view name);

using Renaming = std::unordered_map<std::string, std::string>;
/// Whether its value is a list of layers, such as "a, b(1)".
bool namesLayers(const Setting& setting);
void redirect(Setting& setting, const Renaming& renamed);

/// The sections in file order, each `backbone = other.ini` replaced by that file's layers. A spliced layer
/// whose name is taken gets `_2`, `_3`, ..., and the references within its copy follow it. Each `[]` is a
/// section of its own, named "". A section with `backbone = FILE.onnx` becomes a layer of the type onnx.
///
/// `overrides` are as for applyOverride, and reach backbone sections as well as the layers they bring.
Description readIni(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});

/// Text that reads back as these sections. Throws InputError if a setting cannot be written so.
std::string toIni(const Description& description);

/// Applies "SECTION.KEY=VALUE", appending the section if there is none. An empty VALUE removes the key.
void applyOverride(Description& description, const std::string& text);

}  // namespace trestle
