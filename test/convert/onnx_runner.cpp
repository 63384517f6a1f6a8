// onnx_runner ENGINE FOLDER: runs each NAME.onnx there on the initializers of NAME.in, and writes those of
// NAME.out.ENGINE. It prints "NAME<tab>PROBLEM" for each that is refused.
#include <fstream>
#include <iostream>

#include "convert/onnx/onnx.h"
#include "graph/error.h"

int main(int argc, char** argv) try {
  namespace fs = std::filesystem;
  namespace onnx = trestle::onnx;
  if (argc != 3) return 2;
  const std::string engine = argv[1];
  for (fs::path path : std::vector<fs::path>(fs::directory_iterator(argv[2]), {})) {
    if (path.extension() != ".onnx") continue;
    const std::string name = path.stem();
    std::cerr << name << '\n';
    try {
      const onnx::Document document = onnx::readDocument(path);
      std::vector<onnx::Constant> inputs;
      for (const auto& entry : onnx::readDocument(path.replace_extension(".in")).graph.constants)
        inputs.push_back(entry.second);
      onnx::Document results{document.opset};
      for (const onnx::Constant& output : onnx::run(document, inputs, engine))
        results.graph.constants[fmt::format("{:03}", results.graph.constants.size())] = output;
      // Large results test the writing of external data. The rest are not worth waiting for the disk.
      const std::string bytes = onnx::serialize(results);
      path.replace_extension(".out." + engine);
      if (bytes.size() > 100'000) {
        onnx::writeDocument(path, results, 0);
      } else {
        std::ofstream(path, std::ios::binary) << bytes;
      }
    } catch (const trestle::Error& problem) {
      std::cout << name << '\t' << problem.what() << '\n';
    }
  }
  return 0;
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
