#include "convert/decoder_weights.h"

#include <set>

#include "engine/stored.h"
#include "engine/variable.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

using Piece = WeightLayout::Piece;

struct Strided {
  DType dtype;
  Dims strides;
};

Strided pieceView(const WeightLayout& weight, const Piece& piece, DType dtype) {
  return {dtype, weight.transposed ? Dims{1, weight.rows} : Dims{piece.columns, 1}};
}

/// A transposition goes by bands of columns, so that both sides use whole cache lines.
void copyPiece(const WeightLayout& weight, const Piece& piece, std::byte* to, const Strided& toView,
               const std::byte* from, const Strided& fromView) {
  const int64_t band = weight.transposed ? 64 : piece.columns;
  for (int64_t column = 0; column < piece.columns; column += band) {
    copyStrided({weight.rows, std::min(band, piece.columns - column)}, toView.dtype,
                to + byteSize(toView.dtype, column * toView.strides[1]), toView.strides, fromView.dtype,
                from + byteSize(fromView.dtype, column * fromView.strides[1]), fromView.strides);
  }
}

}  // namespace

std::vector<WeightLayout> layoutOf(const Decoder& decoder, const Naming& naming) {
  const Decoder& d = decoder;
  const bool isGpt2 = d.family == Decoder::Family::gpt2;
  const int64_t queries = d.heads * d.headWidth;
  const int64_t keys = d.keyHeads * d.headWidth;
  LayoutBuilder builder(d.width, isGpt2, naming.transposed);
  builder.table("tokens", naming.tokens, d.tokens);
  if (isGpt2) builder.table("positions", naming.positions, d.context);
  for (int64_t block = 0; block < d.blocks; ++block) {
    const std::string ours = fmt::format("block/{}/", block);
    const std::string theirs = fmt::format("{}{}.", naming.block, block);
    LayoutBuilder::Parts qkv;
    for (const std::string& name : naming.qkv) qkv.emplace_back(theirs + name, keys);
    qkv[0].second = qkv.size() == 1 ? queries + (2 * keys) : queries;

    builder.norm(ours + "norm1", theirs + naming.norm1);
    builder.dense(ours + "attention:qkv", d.width, qkv, d.qkvBias);
    builder.dense(ours + "attention:output", queries, {{theirs + naming.output, d.width}}, d.outputBias);
    builder.norm(ours + "norm2", theirs + naming.norm2);
    if (!isGpt2)
      builder.dense(ours + "mlp:gate", d.width, {{theirs + naming.gate, d.hiddenWidth}}, d.hiddenBias);
    builder.dense(ours + "mlp:up", d.width, {{theirs + naming.up, d.hiddenWidth}}, d.hiddenBias);
    builder.dense(ours + "mlp:down", d.hiddenWidth, {{theirs + naming.down, d.width}}, d.hiddenBias);
  }
  builder.norm("norm", naming.norm);
  if (!d.tied) builder.table("head", naming.head, d.tokens);
  return std::move(builder.weights);
}

void checkTensors(const std::vector<WeightLayout>& layout, const StoredTensors& tensors) {
  std::set<std::string_view> used;
  for (const WeightLayout& weight : layout) {
    for (const Piece& piece : weight.pieces) {
      const auto found = tensors.find(piece.name);
      if (found == tensors.end())
        throw InputError("the configuration needs the tensor {}, which is missing", piece.name);
      const StoredTensor& tensor = found->second;
      const DType dtype = tensor.format->dtype;
      if (dtype != DType::f32 && dtype != DType::f16 && dtype != DType::bf16)
        throw InputError("the tensor {} is {}; only F32, F16 and BF16 are supported", piece.name,
                         tensor.format->safetensors);
      if (tensor.shape != piece.shape) {
        throw InputError("the tensor {} is {}, but the configuration needs {}", piece.name,
                         toString(tensor.shape), toString(piece.shape));
      }
      used.insert(piece.name);
    }
  }
  for (const auto& entry : tensors) {
    if (!used.contains(entry.first))
      throw InputError("the configuration has no use for the tensor {}", entry.first);
  }
}

void setWeights(Model& model, const std::vector<WeightLayout>& layout, const StoredTensors& tensors) {
  Runner& runner = model.runner();
  std::map<std::string_view, const WeightLayout*> left;
  for (const WeightLayout& weight : layout) left[weight.name] = &weight;
  std::vector<std::byte> values;
  for (const Weight* own : runner.network.weights()) {
    Variable& variable = *own->variable;
    const auto found = left.extract(variable.name);
    if (found.empty() || variable.type.shape != Dims{1, 1, found.mapped()->rows, found.mapped()->columns})
      throw InputError("the settings ask for a weight {}, {}, which it does not have", variable.name,
                       toString(variable.type));
    const WeightLayout& weight = *found.mapped();
    if (weight.rows > 1) {
      std::vector<StoredRows> pieces;
      for (const Piece& piece : weight.pieces) {
        const StoredTensor& tensor = tensors.at(piece.name);
        pieces.push_back(
            {.type = {tensor.format->dtype, tensor.shape}, .bytes = {tensor.file, tensor.bytes.data()}});
      }
      store(variable, std::move(pieces), weight.transposed);
      continue;
    }
    values.resize(std::max<size_t>(values.size(), variable.type.bytes()));
    for (const Piece& piece : weight.pieces) {
      const StoredTensor& tensor = tensors.at(piece.name);
      const bool isAligned = reinterpret_cast<uintptr_t>(tensor.bytes.data()) % tensor.format->bytes == 0;
      const Array aligned = isAligned ? Array() : decodeElements(tensor.bytes, *tensor.format, tensor.shape);
      copyPiece(weight, piece, values.data() + byteSize(DType::f32, piece.firstColumn),
                {DType::f32, {weight.columns, 1}}, (isAligned ? tensor.bytes : aligned.bytes()).data(),
                pieceView(weight, piece, tensor.format->dtype));
    }
    variable.write(runner.runtime.stream(variable.context), values.data());
  }
  if (!left.empty())
    warn(fmt::format("the settings leave {} weights unused, such as {}", left.size(), left.begin()->first));
}

std::vector<NamedArray> tensorsOf(Model& model, const std::vector<WeightLayout>& layout,
                                  const std::map<std::string, std::string>& names) {
  std::vector<NamedArray> tensors;
  for (const WeightLayout& weight : layout) {
    const Array values = model.getWeight(names.at(weight.name));
    for (const Piece& piece : weight.pieces) {
      Array& array = tensors.emplace_back(NamedArray{piece.name, Array(DType::f32, piece.shape)}).array;
      copyPiece(weight, piece, array.bytes().data(), pieceView(weight, piece, DType::f32),
                values.bytes().data() + byteSize(DType::f32, piece.firstColumn),
                {DType::f32, {weight.columns, 1}});
    }
  }
  return tensors;
}

}  // namespace trestle
