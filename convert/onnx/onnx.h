// ONNX models in and out; see docs/onnx.md. `loadModel` in convert/convert.h opens an .onnx file too.
#pragma once

#include "convert/onnx/document.h"

namespace trestle {

class Model;

/// Gives an empty model an input layer for each of the file's inputs, and the layer [onnx]. Each override is
/// "SECTION.KEY=VALUE".
void loadOnnx(Model& model, const std::filesystem::path& path,
              const std::vector<std::string>& overrides = {});

/// Before a model is compiled: where an ONNX graph leaves the sizes of an input open, takes them from the
/// .npy arrays that it is about to get. Warns of sizes that are still guesses.
void fitOnnxInputs(Model& model, const std::vector<std::string>& files = {});

/// Writes what the model computes in inference, in fp32, for any batch size.
void saveOnnx(Model& model, const std::filesystem::path& path);

namespace onnx {

/// Plans the graph and runs it once, as the file has it: with its own element types and any shapes, those
/// that depend on the inputs' values included.
std::vector<Constant> run(Document document, const std::vector<Constant>& inputs,
                          const std::string& engine = "cpu");

}  // namespace onnx
}  // namespace trestle
