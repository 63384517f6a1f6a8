// A changed byte nearly always breaks JSON's syntax, so an input that is JSON has its tree changed instead.
#include <nlohmann/json.hpp>
#include <random>

#include "formats/json_limits.h"
#include "graph/error.h"

// Weak, since the usual build has no libFuzzer.
extern "C" [[gnu::weak]] size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

namespace {

using nlohmann::json;

std::vector<json*> nodesOf(json& root) {
  std::vector nodes{&root};
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i]->is_structured()) continue;
    for (json& child : *nodes[i]) nodes.push_back(&child);
  }
  return nodes;
}

void mutate(json& root, std::minstd_rand& random) {
  static const json edges = json::parse(R"([null, true, false, "", [], {}, 0, 1, 2, 3, -1, 0.5, 1e300, 65536,
    2147483648, 9223372036854775807, -9223372036854775808, 18446744073709551615])");
  const std::vector<json*> nodes = nodesOf(root);
  json& node = *nodes[random() % nodes.size()];
  const json other = random() % 2 == 0 ? edges[random() % edges.size()] : *nodes[random() % nodes.size()];
  if (node.is_structured() && !node.empty() && random() % 3 == 0) {
    node.erase(std::next(node.begin(), random() % node.size()));
  } else if (node.is_array() && random() % 2 == 0) {
    node.push_back(other);
  } else if (node.is_string() && random() % 2 == 0) {
    auto& text = node.get_ref<std::string&>();
    const size_t size = text.size();
    text.resize(size + 32);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  } else {
    node = other;
  }
}

/// Empty if it is not JSON.
std::string mutated(std::string_view text, std::minstd_rand& random) try {
  json root = json::parse(trestle::withinJsonLimits(text), nullptr, false);
  if (!root.is_structured()) return "";
  mutate(root, random);
  return root.dump(-1, ' ', false, json::error_handler_t::replace);
} catch (const trestle::InputError&) {
  return "";
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  std::minstd_rand random(seed);
  char* const bytes = reinterpret_cast<char*>(data);
  const std::string text = mutated({bytes, size}, random);
  return text.empty() || text.size() > room ? LLVMFuzzerMutate(data, size, room) : text.copy(bytes, room);
}
