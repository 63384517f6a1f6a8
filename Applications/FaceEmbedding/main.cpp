// Turns aligned face images into embeddings with an ArcFace model in ONNX, and compares two.
#include <cmath>
#include <iostream>
#include <numeric>

#include "convert/convert.h"
#include "formats/image.h"
#include "model/model.h"

namespace {

using namespace trestle;

/// RGB from -1 to 1, as InsightFace's models take it.
Array readFace(const char* path, const TensorDim& input) {
  const Dims shape = input.dims().slice(1, 4);
  Array bytes(DType::u8, shape);
  readImage(path, shape, bytes.bytes());
  Array face = bytes.to(DType::f32);
  for (float& value : face.values<float>()) value = (value - 127.5F) / 127.5F;
  return face;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// Of length 1, so that the product of two is their cosine.
std::vector<double> embed(Model& model, const char* path) {
  std::vector<double> embedding =
      model.inference({readFace(path, model.getInputDimension()[0])})[0].toVector<double>();
  const double length = std::sqrt(dot(embedding, embedding));
  if (!std::isnormal(length)) throw Error("the model gives no usable embedding for {}", path);
  for (double& value : embedding) value /= length;
  return embedding;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) throw InputError("usage: face_embedding MODEL.onnx FACE [OTHER_FACE]");
  const std::unique_ptr<Model> model = loadModel(argv[1], {"model.engine=auto"});
  const std::vector<double> embedding = embed(*model, argv[2]);
  if (argc == 4) {
    std::cout << fmt::format("cosine similarity {:.4f}\n", dot(embedding, embed(*model, argv[3])));
  } else {
    for (const double value : embedding) std::cout << fmt::format("{:.7f}\n", value);
  }
  return 0;
} catch (const std::exception& problem) {
  std::cerr << "error: " << problem.what() << '\n';
  return dynamic_cast<const InputError*>(&problem) != nullptr ? 2 : 1;
}
