#include "contexts/cpu/product/product.h"

#include "engine/system.h"
#include "graph/error.h"
#include "graph/per_thread.h"

namespace trestle::cpu {
namespace {

// The second-level cache holds a packed block of b, and the rows of a and c that meet it.
constexpr int64_t mostDepth = 512;
constexpr int64_t columnStep = 128;
constexpr int64_t rowStep = 4 * rowGrain;
/// A transposed a is packed this many floats at a time. Otherwise bands are long, so that b is seldom packed
/// again.
constexpr int64_t mostPackedA = 1 << 17;
constexpr int64_t longBand = 16 * rowStep;
/// A transposed a is packed in strips of this many rows.
constexpr int64_t stripRows = 2 * rowGrain;
/// A smaller operand is likely to be in the second-level cache already.
constexpr int64_t cachedFloats = 1 << 17;
/// With fewer rows, multiplying takes no longer than reading b, so there is no time to read ahead in.
constexpr int64_t fewRows = 4;
/// Up to this many rows, packing b would take longer than the product.
constexpr int64_t mostStreamedRows = 8;

/// Whether a is stored transposed, and read often enough to be worth a compact copy.
bool worthPacking(const Product::Layout& layout, int64_t panelWidth) {
  return layout.aRows.strides[-1] == 1 && layout.aDepth.strides[-1] >= stripRows &&
         layout.aRows.shape[-1] >= stripRows && layout.columns > panelWidth;
}

/// The copy that other products of this thread have made of the same matrix in the same way, or a new one.
/// So a model's plans, which are many when it generates text, hold one packed copy of a weight between them.
std::shared_ptr<Packed> sharedCopy(const float* matrix, const std::array<int64_t, 5>& layout) {
  auto& copies =
      perThread<std::map<std::pair<const float*, std::array<int64_t, 5>>, std::weak_ptr<Packed>>>();
  std::erase_if(copies, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Packed>& known = copies[{matrix, layout}];
  std::shared_ptr<Packed> copy = known.lock();
  if (!copy) known = copy = std::make_shared<Packed>();
  return copy;
}

}  // namespace

void Walk::list(Range range, int64_t* offsets) const {
  const int64_t length = shape[-1];
  const int64_t stride = strides[-1];
  const Dims outer = shape.slice(0, shape.size() - 1);
  Dims index = outer;
  int64_t line = range.first / length;
  for (int axis = outer.size() - 1; axis >= 0; line /= outer[axis--]) index[axis] = line % outer[axis];
  for (int64_t first = range.first % length, left = range.size(); left > 0;
       first = 0, advance(index, outer)) {
    const int64_t count = std::min(length - first, left);
    const int64_t start = dot(index, strides) + (first * stride);
    for (int64_t i = 0; i < count; ++i) offsets[i] = start + (i * stride);
    offsets += count;
    left -= count;
  }
}

int64_t Walk::offsetOf(int64_t position) const {
  int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; position /= shape[axis--])
    offset += position % shape[axis] * strides[axis];
  return offset;
}

Walk Walk::merged() const {
  Walk fewer{{1}, {strides[-1]}};
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (fewer.shape[-1] > 1 && fewer.strides[-1] != shape[axis] * strides[axis]) {
      fewer.shape.push_back(1);
      fewer.strides.push_back(0);
    }
    fewer.shape[-1] *= shape[axis];
    fewer.strides[-1] = strides[axis];
  }
  return fewer;
}

void Packed::Release::operator()(float* memory) const { os::release(memory); }

void Packed::allocate(int64_t count) {
  const int64_t bytes = byteSize(DType::f32, count);
  if (!storage_) storage_.reset(static_cast<float*>(os::allocate(bytes, bufferAlignment)));
  if (!storage_) throw Error("there is not enough memory for {} bytes of packed weights", bytes);
}

std::optional<Epilogue> finishingOf(const Call& call, int channelAxis) {
  const std::optional<Epilogue> epilogue = Epilogue::of(call, channelAxis);
  if (!epilogue || epilogue->activation.value_or(Prim::relu) != Prim::relu) return std::nullopt;
  return epilogue->bias && call.inputs[*epilogue->bias].dtype == DType::f64 ? std::nullopt : epilogue;
}

Finish finishOf(const Epilogue& epilogue, const Launch& launch) {
  const auto input = [&](std::optional<int> number) {
    return number ? static_cast<const float*>(launch.inputs[*number]) : nullptr;
  };
  return {input(epilogue.bias), input(epilogue.addend), epilogue.activation.has_value()};
}

Product::Product(const Layout& layout, int threads)
    : layout_(layout),
      rows_(layout.aRows.shape.count()),
      depth_(layout.aDepth.shape.count()),
      packsA_(worthPacking(layout, kernel_.panelWidth)),
      depthStep_(packsA_ ? std::clamp(mostPackedA / rows_, mostDepth / 2, mostDepth) : mostDepth) {
  layout_.aRows = layout.aRows.merged();
  layout_.aDepth = layout.aDepth.merged();
  const int64_t padded = roundUp(layout.columns, kernel_.lanes);
  // Below a few rows, reading b costs more than multiplying by it.
  workers_ = workersFor(threads, static_cast<double>(rows_ + 6) * static_cast<double>(depth_ + 4) *
                                     static_cast<double>(padded) / static_cast<double>(2 * kernel_.lanes));
  divide();
  depthStep_ = evenLength(divideUp(depth_, depthParts_), depthStep_);
  bandRows_ = packsA_ ? roundUp(std::min(rows_, mostPackedA / depthStep_), rowStep) : longBand;
  panels_ = {workspaceBytes, depthStep_ * std::min(padded, columnStep), workers_};
  strips_ = {workspaceBytes, packsA_ ? depthStep_ * bandRows_ : 0, workers_};
  partials_ = {workspaceBytes, depthParts_ > 1 ? depthParts_ * rows_ * layout.cPitch : 0};
  aRows_ = {workspaceBytes, rowStep, workers_};
  aDepth_ = {workspaceBytes, depthStep_, workers_};
  for (int64_t i = 0; i < rowStep; ++i) {
    cRows_.push_back(i * layout.cPitch);
    stripRows_.push_back((i / stripRows * stripRows * depthStep_) + (i % stripRows));
  }
  for (int64_t k = 0; packsA_ && k < depthStep_; ++k) stripDepth_.push_back(k * stripRows);
}

/// Picks the division that leaves the busiest worker the fewest cycles, by a rough count.
void Product::divide() {
  const auto longest = [](int64_t count, int parts, int64_t grain) {
    return static_cast<double>(std::min(count, roundUp(divideUp(count, parts), grain)));
  };
  double best = HUGE_VAL;
  for (int depthParts = 1; depthParts <= std::min<int64_t>(workers_, divideUp(depth_, depthStep_));
       ++depthParts) {
    for (int columnParts = 1; depthParts * columnParts <= workers_; ++columnParts) {
      const int rowParts = workers_ / (depthParts * columnParts);
      const double m = longest(rows_, rowParts, 2);
      const double n = longest(roundUp(layout_.columns, kernel_.lanes), columnParts, kernel_.panelWidth);
      const double k = longest(depth_, depthParts, 1);
      const double summing = depthParts > 1 ? 4000 + (m * n) : 0;
      const double multiplying = m * n * k / static_cast<double>(2 * kernel_.lanes);
      // A b that is kept streams in meanwhile. Rows are best left to the worker that made them.
      const double withB =
          layout_.keepsB ? std::max(multiplying, k * n) + (k * n / 20) : multiplying + (k * n / 3);
      // What reads the result next is likely to share it by rows.
      const double crossing = columnParts > 1 ? m * n / 8 : 0;
      const double cycles = withB + (m * k / 4) + summing + crossing;
      if (cycles >= best) continue;
      best = cycles;
      rowParts_ = rowParts;
      columnParts_ = columnParts;
      depthParts_ = depthParts;
    }
  }
}

void Product::keep(const float* b) {
  const int64_t padded = roundUp(layout_.columns, kernel_.lanes);
  if (!kept_ && depth_ * padded >= cachedFloats) {
    kept_ = sharedCopy(b, {depth_, depthStep_, layout_.columns, layout_.bDepthStride, layout_.bColumnStride});
    sharedSource_ = b;
  } else if (!kept_ || (sharedSource_ != nullptr && sharedSource_ != b)) {
    kept_ = std::make_shared<Packed>();
    sharedSource_ = nullptr;
  }
  kept_->allocate(depth_ * padded);
  for (int64_t k = 0; k < depth_; k += depthStep_) {
    kernel_.pack(kept_->data() + (k * padded), b + (k * layout_.bDepthStride), layout_.bDepthStride,
                 layout_.bColumnStride, std::min(depthStep_, depth_ - k), layout_.columns);
  }
}

void Product::run(const float* a, const float* b, float* c, const Finish& finish, void* workspace,
                  Lookahead* later) const {
  const int64_t columns = layout_.columns;
  const int64_t pitch = layout_.cPitch;
  float* const partials = partials_.in(workspace);
  parallel(workers_, [&](int worker) {
    const int layer = worker / (rowParts_ * columnParts_);
    if (layer >= depthParts_) return;
    const Share share{
        Range{0, rows_}.share(worker % rowParts_, rowParts_, 2),
        Range{0, columns}.share(worker / rowParts_ % columnParts_, columnParts_, kernel_.panelWidth),
        Range{0, depth_}.share(layer, depthParts_, depthStep_)};
    const bool whole = depthParts_ == 1;
    runShare({a, b, whole ? c : partials + (layer * rows_ * pitch), whole ? finish : Finish{}, workspace,
              worker, workers_ == 1 && kept_ ? later : nullptr},
             share);
  });
  if (depthParts_ == 1) return;
  const int workers = workersFor(workers_, static_cast<double>(depthParts_ * rows_ * columns) / 2);
  parallel(workers, [&](int worker) {
    const Range rows = Range{0, rows_}.share(worker, workers);
    for (int64_t start = rows.first * pitch; start < rows.last * pitch; start += pitch) {
      kernel_.sum(c + start, partials + start, depthParts_, rows_ * pitch, columns, finish.at(0, start));
      if (layout_.gelu != 0) kernel_.gelu(c, &start, 1, columns, layout_.gelu);
    }
  });
}

/// GELU needs too many registers to go with the sums, so it takes the block while that is in the cache.
void Product::multiply(const Block& block, bool isLast) const {
  kernel_.multiply(block);
  if (isLast && depthParts_ == 1 && layout_.gelu != 0)
    kernel_.gelu(block.c, block.cRows, block.rows, block.columns, layout_.gelu);
}

void Product::runShare(const Operands& operands, const Share& share) const {
  if (share.columns.size() == 0 || share.depth.size() == 0 || share.rows.size() == 0) return;
  if (!kept_ && rows_ <= mostStreamedRows && layout_.bColumnStride == 1 &&
      layout_.columns % kernel_.lanes == 0) {
    streamShare(operands, share);
    return;
  }
  const int64_t band = evenLength(share.rows.size(), bandRows_, rowGrain);
  Share box{share.rows.piece(share.rows.first, band), share.columns.piece(share.columns.first, columnStep),
            share.depth.piece(share.depth.first, depthStep_)};
  // Moves on to the next piece of an axis. Past the last it starts again, and returns false.
  const auto step = [](Range& piece, Range whole, int64_t length) {
    const bool more = piece.last < whole.last;
    piece = whole.piece(more ? piece.last : whole.first, length);
    return more;
  };
  while (box.rows.size() > 0) {
    Share next = box;
    if (!step(next.columns, share.columns, columnStep) && !step(next.depth, share.depth, depthStep_))
      next.rows = share.rows.piece(box.rows.last, band);
    runBox(operands, share, box, next);
    box = next;
  }
}

/// Reads b where it lies, along a few of its rows at a time.
void Product::streamShare(const Operands& operands, const Share& share) const {
  constexpr int64_t streams = 16;
  int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  int64_t* const aDepth = aDepth_.in(operands.workspace, operands.worker);
  layout_.aRows.list(share.rows, aRows);
  const int64_t step = share.columns.size() > kernel_.panelWidth ? std::min(streams, depthStep_) : depthStep_;
  for (int64_t k = share.depth.first; k < share.depth.last; k += step) {
    const Range depth = share.depth.piece(k, step);
    const Finish finish = depth.last == share.depth.last ? operands.finish : Finish{};
    layout_.aDepth.list(depth, aDepth);
    for (int64_t j = share.columns.first; j < share.columns.last; j += kernel_.panelWidth) {
      const int64_t corner = (share.rows.first * layout_.cPitch) + j;
      multiply(
          {operands.a, aRows, aDepth, operands.b + (k * layout_.bDepthStride) + j, operands.c + corner,
           cRows_.data(), share.rows.size(), depth.size(), share.columns.piece(j, kernel_.panelWidth).size(),
           k > share.depth.first, finish.at(j, corner), nullptr, layout_.bDepthStride},
          depth.last == share.depth.last);
    }
  }
}

const float* Product::keptPanels(const Share& box) const {
  return kept_->data() + (box.depth.first * roundUp(layout_.columns, kernel_.lanes)) +
         (box.columns.first * box.depth.size());
}

/// As much of this part of a as lies like a plain matrix.
Lookahead::Region Product::regionOfA(const float* a, Range rows, Range depth) const {
  const Walk& down = layout_.aRows;
  const Walk& along = layout_.aDepth;
  // Small leaps, such as those over an image's padding, are walked through.
  const auto steps = [](const Walk& walk, Range range) {
    const int64_t span = walk.offsetOf(range.last - 1) - walk.offsetOf(range.first);
    const int64_t count = (span / std::max<int64_t>(walk.strides[-1], 1)) + 1;
    return count > 0 && count <= 2 * range.size() ? count : std::min(range.size(), walk.shape[-1]);
  };
  if (rows_ * depth_ < cachedFloats || rows.size() <= 0) return {};
  Lookahead::Region region =
      Lookahead::Region::matrix(a + down.offsetOf(rows.first) + along.offsetOf(depth.first), down.strides[-1],
                                along.strides[-1], steps(down, rows), steps(along, depth));
  if (region.stride <= region.length)
    region = {region.first, region.length + ((region.runs - 1) * region.stride), 1};
  return region;
}

void Product::runBox(const Operands& operands, const Share& share, const Share& box,
                     const Share& next) const {
  const int64_t depth = box.depth.size();
  const float* panels = panels_.in(operands.workspace, operands.worker);
  Lookahead own;
  Lookahead& ahead = operands.later != nullptr ? *operands.later : own;
  if (kept_) {
    panels = keptPanels(box);
    if (operands.later == nullptr && depth_ * share.columns.size() >= cachedFloats &&
        box.rows.size() >= fewRows)
      ahead.add({keptPanels(next), next.depth.size() * next.columns.size(), 1});
  } else {
    const auto source = [&](const Share& part) {
      return operands.b + (part.depth.first * layout_.bDepthStride) +
             (part.columns.first * layout_.bColumnStride);
    };
    kernel_.pack(panels_.in(operands.workspace, operands.worker), source(box), layout_.bDepthStride,
                 layout_.bColumnStride, depth, box.columns.size());
    if (next.rows.size() > 0) {
      ahead.add(Lookahead::Region::matrix(source(next), layout_.bDepthStride, layout_.bColumnStride,
                                          next.depth.size(), next.columns.size()));
    }
  }

  int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  int64_t* const aDepth = aDepth_.in(operands.workspace, operands.worker);
  const Finish finish = box.depth.last == share.depth.last ? operands.finish : Finish{};
  // The band of a stays the same along the columns.
  const auto isFresh = [&](const Share& part) {
    return !packsA_ || part.columns.first == share.columns.first;
  };
  if (box.columns.first == share.columns.first) layout_.aDepth.list(box.depth, aDepth);
  for (int64_t i = box.rows.first, step = 0; i < box.rows.last; i += step) {
    // One or two rows left over are better taken with some more.
    const int64_t over = box.rows.last - i - rowStep;
    step = !packsA_ && over > 0 && over <= 2 ? rowStep - rowGrain : rowStep;
    const Range rows = box.rows.piece(i, step);
    float* const strips =
        strips_.in(operands.workspace, operands.worker) + (packsA_ ? (i - box.rows.first) * depthStep_ : 0);
    if (isFresh(box)) layout_.aRows.list(rows, aRows);
    if (isFresh(box) && packsA_) packRows(strips, operands, rows.size(), depth);
    ahead.urgent = {};
    if (rows.last < box.rows.last && isFresh(box))
      ahead.urgent = regionOfA(operands.a, box.rows.piece(rows.last, rowStep), box.depth);
    if (rows.last == box.rows.last && isFresh(next))
      ahead.urgent = regionOfA(operands.a, next.rows.piece(next.rows.first, rowStep), next.depth);
    for (int64_t j = box.columns.first; j < box.columns.last; j += kernel_.panelWidth) {
      const int64_t corner = (i * layout_.cPitch) + j;
      multiply({packsA_ ? strips : operands.a, packsA_ ? stripRows_.data() : aRows,
                packsA_ ? stripDepth_.data() : aDepth, panels + ((j - box.columns.first) * depth),
                operands.c + corner, cRows_.data(), rows.size(), depth,
                box.columns.piece(j, kernel_.panelWidth).size(), box.depth.first > share.depth.first,
                finish.at(j, corner), &ahead},
               box.depth.last == share.depth.last);
    }
  }
}

/// Copies the rows that the worker's tables list.
void Product::packRows(float* strips, const Operands& operands, int64_t rows, int64_t depth) const {
  const int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  for (int64_t i = 0, length = 0; i < rows; i += length) {
    length = 1;
    while (i + length < rows && (i + length) % stripRows != 0 && aRows[i + length] == aRows[i] + length)
      ++length;
    kernel_.copyRuns(strips + stripRows_[i], stripRows, operands.a + aRows[i],
                     aDepth_.in(operands.workspace, operands.worker), depth, length);
  }
}

}  // namespace trestle::cpu
