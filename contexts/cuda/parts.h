// The parts of a bundle, and the text that works out single elements of those that are loops.
#pragma once

#include "contexts/codegen/routine.h"
#include "contexts/codegen/text.h"
#include "engine/loop.h"

namespace trestle::cuda {

struct Part {
  Call call;
  /// For its inputs and then its outputs, as linkOf gives them.
  std::vector<int64_t> links;

  int64_t outputLink(size_t output) const { return links[call.inputs.size() + output]; }
  /// Which of its outputs that is, if any.
  std::optional<size_t> outputAt(int64_t link) const;
  bool isLoop() const;
};

/// Any other call is its own only part.
std::vector<Part> partsOf(const Call& call);

/// The address of each of a part's operands. One that stays inside the bundle has none.
std::vector<std::string> addressesOf(const Part& part, const codegen::Routine& routine);

/// For a Source's functions. The kernel says itself, with AWAIT(), where it needs the results of those before
/// it. Some block must get there, and none may write to memory before. The next kernel can start from then
/// on, or from LET_NEXT_START().
extern const std::string_view earlyStart;

/// An element is named by a u32: its offset in the `guide`, an output that has no gaps.
class Elements {
 public:
  Elements(const Call& call, std::vector<std::string> addresses, size_t guide, codegen::Code& code)
      : loop(call), addresses_(std::move(addresses)), guide_(loop.outputs[guide].strides), code_(code) {}

  std::string load(size_t input, const std::string& element);
  std::string value(int instruction, const std::string& element);
  /// As the output's dtype.
  std::string result(size_t output, const std::string& element);
  void store(size_t output, const std::string& element, const std::string& condition);

  const Loop loop;
  /// The names of inputs that are at hand, and of the reductions that are done, by instruction.
  std::map<int64_t, std::string> given;
  std::map<int, std::string> totals;

 private:
  std::string offset(const Dims& strides, const std::string& element);
  std::string evaluate(int instruction, const std::string& element, std::vector<std::string>& known);

  std::vector<std::string> addresses_;
  Dims guide_;
  codegen::Code& code_;
};

}  // namespace trestle::cuda
