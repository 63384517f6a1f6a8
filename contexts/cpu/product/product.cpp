#include "contexts/cpu/product/product.h"

namespace trestle::cpu {
namespace {

// The second-level cache holds a packed block of b, and the rows of a and c that meet it.
constexpr int64_t mostDepth = 160;
constexpr int64_t columnStep = 256;
constexpr int64_t rowStep = 4 * rowGrain;
/// This many rows are finished before the next are begun, so that their sums stay in a cache.
constexpr int64_t bandRows = 16 * rowStep;
/// A transposed a is packed in strips of this many rows.
constexpr int64_t stripRows = 2 * rowGrain;
/// A smaller operand is likely to be in the second-level cache already.
constexpr int64_t cachedFloats = 1 << 17;
/// With fewer rows, multiplying takes no longer than reading b, so there is no time to read ahead in.
constexpr int64_t fewRows = 4;

/// Whether a is stored transposed, and read often enough to be worth a compact copy.
bool worthPacking(const Product::Layout& layout, int64_t panelWidth) {
  return layout.aRows.strides[-1] == 1 && layout.aDepth.strides[-1] >= stripRows &&
         layout.aRows.shape[-1] >= stripRows && layout.columns > panelWidth;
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
      depthStep_(evenLength(depth_, mostDepth)),
      packsA_(worthPacking(layout, kernel_.panelWidth)) {
  layout_.aRows = layout.aRows.merged();
  layout_.aDepth = layout.aDepth.merged();
  const int64_t padded = roundUp(layout.columns, kernel_.lanes);
  // Below a few rows, reading b costs more than multiplying by it.
  workers_ = workersFor(threads, static_cast<double>(rows_ + 6) * static_cast<double>(depth_ + 4) *
                                     static_cast<double>(padded) / static_cast<double>(2 * kernel_.lanes));
  divide();
  panels_ = {workspaceBytes, depthStep_ * std::min(padded, columnStep), workers_};
  strips_ = {workspaceBytes, packsA_ ? depthStep_ * rowStep : 0, workers_};
  partials_ = {workspaceBytes, depthParts_ > 1 ? depthParts_ * rows_ * layout.columns : 0};
  aRows_ = {workspaceBytes, rowStep, workers_};
  aDepth_ = {workspaceBytes, depthStep_, workers_};
  cRows_ = {workspaceBytes, rowStep, workers_};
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
      const double k = longest(depth_, depthParts, depthStep_);
      const double summing = depthParts > 1 ? 4000 + (m * n) : 0;
      const double cycles =
          (m * n * k / static_cast<double>(2 * kernel_.lanes)) + (k * n / 3) + (m * k / 4) + summing;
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
  kept_.allocate(depth_ * padded);
  for (int64_t k = 0; k < depth_; k += depthStep_) {
    kernel_.pack(kept_.data() + (k * padded), b + (k * layout_.bDepthStride), layout_.bDepthStride,
                 layout_.bColumnStride, std::min(depthStep_, depth_ - k), layout_.columns);
  }
}

void Product::run(const float* a, const float* b, float* c, const Finish& finish, void* workspace) const {
  const int64_t columns = layout_.columns;
  float* const partials = partials_.in(workspace);
  parallel(workers_, [&](int worker) {
    const int layer = worker / (rowParts_ * columnParts_);
    if (layer >= depthParts_) return;
    const Share share{
        Range{0, rows_}.share(worker % rowParts_, rowParts_, 2),
        Range{0, columns}.share(worker / rowParts_ % columnParts_, columnParts_, kernel_.panelWidth),
        Range{0, depth_}.share(layer, depthParts_, depthStep_)};
    const bool whole = depthParts_ == 1;
    runShare({a, b, whole ? c : partials + (layer * rows_ * columns), whole ? finish : Finish{}, workspace,
              worker},
             share);
  });
  if (depthParts_ == 1) return;
  const int workers = workersFor(workers_, static_cast<double>(depthParts_ * rows_ * columns) / 2);
  parallel(workers, [&](int worker) {
    const Range rows = Range{0, rows_}.share(worker, workers);
    for (int64_t start = rows.first * columns; start < rows.last * columns; start += columns)
      kernel_.sum(c + start, partials + start, depthParts_, rows_ * columns, columns, finish.at(0, start));
  });
}

void Product::runShare(const Operands& operands, const Share& share) const {
  for (int64_t i = share.rows.first; i < share.rows.last; i += bandRows) {
    for (int64_t j = share.columns.first; j < share.columns.last; j += columnStep) {
      for (int64_t k = share.depth.first; k < share.depth.last; k += depthStep_) {
        runBox(operands, share,
               {share.rows.piece(i, bandRows), share.columns.piece(j, columnStep),
                share.depth.piece(k, depthStep_)});
      }
    }
  }
}

const float* Product::keptPanels(const Share& box) const {
  return kept_.data() + (box.depth.first * roundUp(layout_.columns, kernel_.lanes)) +
         (box.columns.first * box.depth.size());
}

/// As much of this part of a as lies like a plain matrix.
Lookahead::Region Product::regionOfA(const float* a, Range rows, Range depth) const {
  const Walk& down = layout_.aRows;
  const Walk& along = layout_.aDepth;
  if (rows_ * depth_ < cachedFloats || rows.size() <= 0) return {};
  Lookahead::Region region = Lookahead::Region::matrix(
      a + down.offsetOf(rows.first) + along.offsetOf(depth.first), down.strides[-1], along.strides[-1],
      std::min(rows.size(), down.shape[-1]), std::min(depth.size(), along.shape[-1]));
  if (region.stride <= region.length)
    region = {region.first, region.length + ((region.runs - 1) * region.stride), 1};
  return region;
}

void Product::runBox(const Operands& operands, const Share& share, const Share& box) const {
  const bool isLast = box.depth.last == share.depth.last;
  Share next{box.rows, box.columns,
             share.depth.piece(isLast ? share.depth.first : box.depth.last, depthStep_)};
  if (isLast) next.columns = share.columns.piece(box.columns.last, columnStep);
  if (next.columns.size() <= 0) {
    next.rows = share.rows.piece(box.rows.last, bandRows);
    next.columns = share.columns.piece(share.columns.first, columnStep);
  }

  const int64_t depth = box.depth.size();
  const float* panels = panels_.in(operands.workspace, operands.worker);
  Lookahead ahead;
  if (kept_) {
    panels = keptPanels(box);
    if (depth_ * share.columns.size() >= cachedFloats && box.rows.size() >= fewRows)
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
  int64_t* const cRows = cRows_.in(operands.workspace, operands.worker);
  const float* const a = packsA_ ? strips_.in(operands.workspace, operands.worker) : operands.a;
  const Finish finish = isLast ? operands.finish : Finish{};
  layout_.aDepth.list(box.depth, aDepth);
  for (int64_t i = 0; i < std::min(rowStep, box.rows.size()); ++i) cRows[i] = i * layout_.columns;
  for (int64_t i = box.rows.first; i < box.rows.last; i += rowStep) {
    const Range rows = box.rows.piece(i, rowStep);
    layout_.aRows.list(rows, aRows);
    if (packsA_) packRows(operands, rows.size(), depth);
    ahead.urgent = rows.last < box.rows.last
                       ? regionOfA(operands.a, box.rows.piece(rows.last, rowStep), box.depth)
                       : regionOfA(operands.a, next.rows.piece(next.rows.first, rowStep), next.depth);
    for (int64_t j = box.columns.first; j < box.columns.last; j += kernel_.panelWidth) {
      const int64_t corner = (i * layout_.columns) + j;
      kernel_.multiply({a, aRows, packsA_ ? stripDepth_.data() : aDepth,
                        panels + ((j - box.columns.first) * depth), operands.c + corner, cRows, rows.size(),
                        depth, box.columns.piece(j, kernel_.panelWidth).size(),
                        box.depth.first > share.depth.first, finish.at(j, corner), &ahead});
    }
  }
}

/// Copies the rows that the worker's tables list into its strips, and points the table of rows at them.
void Product::packRows(const Operands& operands, int64_t rows, int64_t depth) const {
  int64_t* const aRows = aRows_.in(operands.workspace, operands.worker);
  for (int64_t i = 0; i < rows;) {
    int64_t length = 1;
    while (i + length < rows && (i + length) % stripRows != 0 && aRows[i + length] == aRows[i] + length)
      ++length;
    const int64_t place = (i / stripRows * stripRows * depth) + (i % stripRows);
    kernel_.copyRuns(strips_.in(operands.workspace, operands.worker) + place, stripRows,
                     operands.a + aRows[i], aDepth_.in(operands.workspace, operands.worker), depth, length);
    for (int64_t row = 0; row < length; ++row) aRows[i++] = place + row;
  }
}

}  // namespace trestle::cpu
