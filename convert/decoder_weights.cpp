#include "convert/decoder_weights.h"

#include <set>

#include "convert/adapters.h"
#include "engine/stored.h"
#include "engine/variable.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

using Piece = WeightLayout::Piece;

std::vector<int64_t> rotaryOrder(const Decoder& decoder, Decoder::Pairs theirs) {
  if (decoder.pairs == theirs) return {};
  const int64_t half = decoder.headWidth / 2;
  const auto place = [&](Decoder::Pairs pairs, int64_t pair, int64_t member) {
    if (pairs == Decoder::Pairs::adjacent) return (2 * pair) + member;
    return ((pairs == Decoder::Pairs::halves ? member : 1 - member) * half) + pair;
  };
  std::vector<int64_t> order(2 * half);
  for (int64_t i = 0; i < 2 * half; ++i)
    order[place(theirs, i / 2, i % 2)] = place(decoder.pairs, i / 2, i % 2);
  return order;
}

enum class Into : uint8_t { file, model };

/// A piece's bytes in the other one's order. Each output is a row, so quantised blocks stay whole.
std::vector<std::byte> reordered(const Piece& piece, std::span<const std::byte> from, Into into) {
  std::vector<std::byte> to(from.begin(), from.end());
  const int64_t period = std::ssize(piece.order);
  const int64_t size = std::ssize(from) / piece.columns;
  for (int64_t theirs = 0; period > 0 && theirs < piece.columns; ++theirs) {
    const int64_t ours = theirs - (theirs % period) + piece.order[theirs % period];
    std::copy_n(&from[(into == Into::file ? ours : theirs) * size], size,
                &to[(into == Into::file ? theirs : ours) * size]);
  }
  return to;
}

/// They stay in the file unless their order changes.
StoredRows rowsOf(const Piece& piece, const StoredTensor& tensor) {
  const Dims shape{tensor.shape[0], std::ssize(tensor.bytes) / tensor.shape[0] / tensor.format->bytes};
  StoredRows rows{{tensor.format->dtype, shape}, tensor.quantization, {tensor.file, tensor.bytes.data()}};
  if (piece.order.empty()) return rows;
  const auto copy = std::make_shared<std::vector<std::byte>>(reordered(piece, tensor.bytes, Into::model));
  rows.bytes = {copy, copy->data()};
  return rows;
}

Dims stridesOf(const WeightLayout& weight, const Piece& piece) {
  return weight.transposed ? Dims{1, weight.rows} : Dims{piece.columns, 1};
}

}  // namespace

std::vector<WeightLayout> layoutOf(const Decoder& decoder, const Naming& naming) {
  const Decoder& d = decoder;
  const bool isGpt2 = d.family == Decoder::Family::gpt2;
  const int64_t queries = d.heads * d.headWidth;
  const int64_t keys = d.keyHeads * d.headWidth;
  std::set<std::string> rotated;
  LayoutBuilder builder(d.width, isGpt2, naming.transposed);
  const auto norm = [&](const std::string& layer, const std::string& name) {
    if (d.family == Decoder::Family::nanochat) {
      builder.weights.push_back({layer + ":gamma", 1, d.width});
    } else {
      builder.norm(layer, name);
    }
  };
  builder.table("tokens", naming.tokens, d.tokens);
  if (isGpt2) builder.table("positions", naming.positions, d.context);
  if (d.family == Decoder::Family::nanochat) norm("norm0", "");
  for (int64_t block = 0; block < d.blocks; ++block) {
    const std::string ours = fmt::format("block/{}/", block);
    const std::string theirs = fmt::format("{}{}.", naming.block, block);
    LayoutBuilder::Parts qkv;
    for (const std::string& name : naming.qkv) qkv.emplace_back(theirs + name, keys);
    qkv[0].second = qkv.size() == 1 ? queries + (2 * keys) : queries;
    if (!isGpt2) rotated.insert({qkv[0].first, qkv[1].first});

    norm(ours + "norm1", theirs + naming.norm1);
    if (d.joined) {
      builder.dense(ours + "attention:qkv", d.width, qkv, d.qkvBias);
    } else {
      for (size_t i = 0; const char* role : {"query", "key", "value"})
        builder.dense(ours + "attention:" + role, d.width, {qkv.at(i++)}, d.qkvBias);
    }
    builder.dense(ours + "attention:output", queries, {{theirs + naming.output, d.width}}, d.outputBias);
    norm(ours + "norm2", theirs + naming.norm2);
    if (d.isGated())
      builder.dense(ours + "mlp:gate", d.width, {{theirs + naming.gate, d.hiddenWidth}}, d.hiddenBias);
    builder.dense(ours + "mlp:up", d.width, {{theirs + naming.up, d.hiddenWidth}}, d.hiddenBias);
    builder.dense(ours + "mlp:down", d.hiddenWidth, {{theirs + naming.down, d.width}}, d.hiddenBias);
  }
  norm("norm", naming.norm);
  if (!d.tied) builder.table("head", naming.head, d.tokens);
  const std::vector<int64_t> order = rotaryOrder(decoder, naming.pairs);
  for (WeightLayout& weight : builder.weights) {
    for (Piece& piece : weight.pieces) {
      if (rotated.contains(piece.name.substr(0, piece.name.rfind('.')))) piece.order = order;
    }
  }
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
      const bool isQuantized = tensor.quantization != Quantization::none;
      const bool isPlain = dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
      if (isQuantized ? weight.rows == 1 : !isPlain)
        throw InputError("the tensor {} is {}; only F32, F16 and BF16 are supported", piece.name,
                         isQuantized ? info(tensor.quantization).name : tensor.format->safetensors);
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
    if (isAdapter(variable.name)) continue;
    const auto found = left.extract(variable.name);
    if (found.empty() || variable.type.shape != Dims{1, 1, found.mapped()->rows, found.mapped()->columns})
      throw InputError("the settings ask for a weight {}, {}, which it does not have", variable.name,
                       toString(variable.type));
    const WeightLayout& weight = *found.mapped();
    if (weight.pieces.empty()) continue;
    if (weight.rows > 1) {
      std::vector<StoredRows> pieces;
      pieces.reserve(weight.pieces.size());
      for (const Piece& piece : weight.pieces) pieces.push_back(rowsOf(piece, tensors.at(piece.name)));
      store(variable, std::move(pieces), weight.transposed);
      continue;
    }
    values.resize(std::max<size_t>(values.size(), variable.type.bytes()));
    for (const Piece& piece : weight.pieces) {
      const StoredTensor& tensor = tensors.at(piece.name);
      // A copy, and so aligned, which the file's bytes may not be.
      const std::vector<std::byte> own = reordered(piece, tensor.bytes, Into::model);
      copyStrided({weight.rows, piece.columns}, DType::f32,
                  values.data() + byteSize(DType::f32, piece.firstColumn), {weight.columns, 1},
                  tensor.format->dtype, own.data(), stridesOf(weight, piece));
    }
    variable.write(runner.runtime.stream(variable.context), values.data());
  }
  if (!left.empty())
    warn(fmt::format("the settings leave {} weights unused, such as {}", left.size(), left.begin()->first));
}

Array ModelPiece::values() const {
  const Array whole = mergedWeight(model_, name_);
  Array own(DType::f32, piece_.shape);
  copyStrided({weight_.rows, piece_.columns}, DType::f32, own.bytes().data(), stridesOf(weight_, piece_),
              DType::f32, whole.bytes().data() + byteSize(DType::f32, piece_.firstColumn),
              {weight_.columns, 1});
  if (!piece_.order.empty()) own = Array(own.type(), reordered(piece_, own.bytes(), Into::file));
  return own;
}

const StoredRows* ModelPiece::stored() const {
  model_.exchangeWeights();
  const std::vector<const Weight*>& weights = model_.runner().network.weights();
  const auto own = std::ranges::find(weights, name_, [](const Weight* each) { return each->variable->name; });
  const StoredWeight* whole = (*own)->variable->stored().get();
  if (whole == nullptr || hasAdapter(model_, name_) || whole->transposed != weight_.transposed ||
      whole->pieces.size() != weight_.pieces.size())
    return nullptr;
  return &whole->pieces[&piece_ - weight_.pieces.data()];
}

std::vector<std::byte> ModelPiece::storedBytes() const {
  const StoredRows& rows = *stored();
  return reordered(piece_, {rows.bytes.get(), static_cast<size_t>(rows.type.bytes())}, Into::file);
}

std::vector<NamedArray> tensorsOf(Model& model, const std::vector<WeightLayout>& layout,
                                  const std::map<std::string, std::string>& names) {
  std::vector<NamedArray> tensors;
  for (const WeightLayout& weight : layout) {
    const std::string& name = names.at(weight.name);
    if (weight.pieces.empty() && std::ranges::count(model.getWeight(name).toVector(), 1) != weight.columns)
      throw InputError(
          "{} is not all ones, and this format has no place for it; train with trainable = false there",
          name);
    for (const Piece& piece : weight.pieces)
      tensors.push_back({piece.name, ModelPiece(model, name, weight, piece).values()});
  }
  return tensors;
}

}  // namespace trestle
