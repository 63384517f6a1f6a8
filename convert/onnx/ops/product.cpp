// Matrix products.
#include "convert/onnx/ops/ops.h"
#include "graph/ops/matmul.h"

namespace trestle::onnx {
namespace {

Tensors gemm(const Call& c) {
  if (c[1].rank() != 2) throw InputError("it needs a matrix, not {}", toString(c[1].type()));
  const double alpha = c.real("alpha", 1);
  const double beta = c.real("beta", 1);
  const Tensor y = matmul(c.flag("transA") && c[0].rank() > 1 ? transpose(c[0]) : c[0],
                          c.flag("transB") ? transpose(c[1]) : c[1]);
  const bool adds = c.has(2) && beta != 0;
  const auto finish = [&](Scalar product, Scalar bias) {
    return adds ? alpha * product + beta * bias : alpha * product;
  };
  return {mapAs(y.type(), finish, y, adds ? c[2] : y)};
}

/// An operand of Einsum with a letter for each axis. Digits stand for the axes of an ellipsis.
struct Labelled {
  /// With just these axes in this order: others are summed, and new ones have size 1.
  Tensor arranged(const std::string& wanted) const {
    Dims order;
    Dims shape;
    for (const char letter : wanted) {
      const size_t axis = letters.find(letter);
      if (axis != std::string::npos) order.push_back(static_cast<int64_t>(axis));
      shape.push_back(sizeOf(letter));
    }
    Dims summed;
    for (const int64_t axis : allAxes(x.rank())) {
      if (!order.contains(axis)) summed.push_back(axis);
    }
    return reshape(permute(summed.empty() ? x : cast(sum(x, summed), x.dtype()), order + summed), shape);
  }

  bool has(char letter) const { return letters.find(letter) != std::string::npos; }
  int64_t sizeOf(char letter) const {
    return has(letter) ? x.size(static_cast<int>(letters.find(letter))) : 1;
  }

  Tensor x;
  std::string letters;
};

std::string spelledOut(std::string term, int64_t axes) {
  constexpr std::string_view digits = "76543210";
  const size_t dots = term.find("...");
  if (dots != std::string::npos)
    term.replace(dots, 3, digits.substr(digits.size() - std::clamp<int64_t>(axes, 0, 8)));
  return term;
}

/// A letter that comes twice takes the diagonal.
Labelled labelled(Tensor x, const std::string& term) {
  std::string letters = spelledOut(term, x.rank() + 3 - std::ssize(term));
  if (std::ssize(letters) != x.rank())
    throw InputError("the term '{}' does not fit {}", term, toString(x.type()));
  for (int later = x.rank() - 1; later > 0; --later) {
    const auto first = static_cast<int>(letters.find(letters[later]));
    if (first == later) continue;
    const int64_t size = x.size(first);
    if (x.size(later) != size) throw InputError("the term '{}' does not fit {}", term, toString(x.type()));
    x = moveAxis(x, later, first + 1);
    const Dims merged = x.shape().slice(0, first) + Dims{size * size} + x.shape().slice(first + 2, x.rank());
    x = slice(reshape(x, merged), first, 0, size * size, size + 1);
    letters.erase(later, 1);
  }
  return {x, letters};
}

/// One matrix product, which sums the letters that both have and `kept` does not.
Labelled contract(const Labelled& a, const Labelled& b, const std::string& kept) {
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char letter : a.letters) {
    const bool stays = kept.find(letter) != std::string::npos;
    if (b.has(letter)) (stays ? batch : inner) += letter;
    if (!b.has(letter) && stays) rows += letter;
  }
  for (const char letter : b.letters) {
    if (!a.has(letter) && kept.find(letter) != std::string::npos) columns += letter;
  }
  const auto sizes = [&](const std::string& letters) {
    Dims shape;
    for (const char letter : letters)
      shape.push_back(broadcastShapes({a.sizeOf(letter)}, {b.sizeOf(letter)})[0]);
    return shape;
  };
  const auto matrices = [&](const Labelled& term, const std::string& down, const std::string& across) {
    const Tensor x = expand(term.arranged(batch + down + across), sizes(batch + down + across));
    return reshape(x, {sizes(batch).count(), sizes(down).count(), sizes(across).count()});
  };
  const std::string letters = batch + rows + columns;
  return {reshape(matmul(matrices(a, rows, inner), matrices(b, inner, columns)), sizes(letters)), letters};
}

Tensors einsum(const Call& c) {
  std::string equation = c.attribute<std::string>("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::vector<Labelled> terms;
  std::string all;
  for (size_t start = 0; start <= std::min(arrow, equation.size());) {
    const size_t end = std::min({equation.find(',', start), arrow, equation.size()});
    const std::string term = equation.substr(start, end - start);
    terms.push_back(labelled(c[terms.size()], term));
    all += spelledOut(term, c[terms.size() - 1].rank() + 3 - std::ssize(term));
    start = end + 1;
  }
  int64_t broadcastAxes = 0;
  while (all.find(static_cast<char>('0' + broadcastAxes)) != std::string::npos) ++broadcastAxes;
  std::string result = arrow != std::string::npos ? equation.substr(arrow + 2) : "...";
  for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
    if (std::ranges::count(all, letter) == 1) result += letter;
  }
  result = spelledOut(result, broadcastAxes);
  if (terms.size() != c.inputs.size() || result.find_first_not_of(all) != std::string::npos)
    throw InputError("the equation '{}' does not fit its inputs", equation);

  Labelled y = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string kept = result;
    for (size_t later = i + 1; later < terms.size(); ++later) kept += terms[later].letters;
    y = contract(y, terms[i], kept);
  }
  return {y.arranged(result)};
}

}  // namespace

Rules productRules() {
  return {
      {"Einsum", einsum},
      {"Gemm", gemm, Rule::none, true},
      {"MatMul", [](const Call& c) -> Tensors { return {matmul(c[0], c[1])}; }, Rule::none, true},
  };
}

}  // namespace trestle::onnx
