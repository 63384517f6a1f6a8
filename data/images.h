#pragma once

#include <filesystem>
#include <map>

#include "data/samples.h"

namespace trestle {

/// Image files as a model's one input, decoded when they are first read. As many as fit in `cacheBytes` are
/// kept. If the fields include a label, `classes` has each file's number.
std::unique_ptr<Samples> samplesFromImages(std::vector<std::string> files, const std::vector<Field>& fields,
                                           int64_t cacheBytes = 0, std::vector<int32_t> classes = {});

/// The images of each class in a folder of folders. It warns of what it skips.
std::map<std::string, std::vector<std::string>> listImageClasses(const std::filesystem::path& root);

/// Throws InputError unless there is one input, and at most one label, which is a class.
void checkImageFields(const std::vector<Field>& fields);

}  // namespace trestle
