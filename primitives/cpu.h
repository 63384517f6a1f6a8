// The jobs on the host's processor. How one is cut up depends on its layout alone, and not on the number of
// threads, so neither do its results.
#pragma once

#include <cstring>

#include "primitives/jobs.h"

namespace trestle::primitives::detail {

// Each of these is compiled with all that the action calls inlined, the user's operators too.
[[gnu::flatten]] void withBaseline(const auto& action) { action(); }
#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,fma")]] void withAvx2(const auto& action) { action(); }
[[gnu::flatten, gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]] void withAvx512(
    const auto& action) {
  action();
}
#endif

void withBestVectors(const auto& action) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return withAvx512(action);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return withAvx2(action);
#endif
  withBaseline(action);
}

/// Loops of this fixed length are vectorised even at -O2.
constexpr int64_t chunk = 16;

/// Calls action(i, i % lanes) for each i below `count`. `lanes` is a power of two, and at least a chunk.
void forEachLane(int64_t count, int64_t lanes, const auto& action) {
  int64_t first = 0;
  for (; first + chunk <= count; first += chunk) {
    for (int64_t i = 0; i < chunk; ++i) action(first + i, (first & (lanes - 1)) + i);
  }
  for (int64_t i = first; i < count; ++i) action(i, i & (lanes - 1));
}

/// How many elements are worked on at a time: few enough for several packs to stay in the nearest cache.
template <class... T>
constexpr int64_t packWidth = std::max<int64_t>(std::bit_floor(4096 / std::max({sizeof(T)...})), chunk);

/// Gives packs of any stride as adjacent elements, so that one vector loop serves every layout.
template <class T, int64_t width>
class Stage {
 public:
  Stage() {}  // NOLINT(modernize-use-equals-default): that would clear the array.

  template <class Pointer>
  const T* load(Pointer from, int64_t stride, int64_t count) {
    if constexpr (std::is_pointer_v<Pointer>) {
      if (stride == 1) return from;
    }
    if (stride == 0) {
      forEachLane(count, width, [&, value = from[0]](int64_t i, int64_t) { values_[i] = value; });
    } else {
      forEachLane(count, width, [&](int64_t i, int64_t) { values_[i] = from[i * stride]; });
    }
    return values_;
  }

 private:
  alignas(64) alignas(T) T values_[width];
};

template <class To, class T>
void store(To* to, int64_t stride, const T* values, int64_t count) {
  if (std::is_same_v<To, T> && stride == 1) {
    std::memcpy(static_cast<void*>(to), values, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = static_cast<To>(values[i]);
  }
}

class Cpu {
 public:
  /// For the offsets of reductions that are small enough.
  using NarrowIndex = int64_t;

  explicit Cpu(Stream& stream) : stream_(stream) {}

  template <class T, class Map, class Combine, class... Sources>
  static void plan(Reduction<int64_t, T, Map, Combine, Sources...>& job) {
    constexpr int64_t width = packWidth<T, ElementAt<Sources>...>;
    const int64_t kept = job.kept.axes[0].size;
    const int64_t reduced = job.reduced.axes[0].size;
    job.packsKept = std::min(kept, reduced) < chunk ? kept > reduced : job.kept.spacing < job.reduced.spacing;
    job.packed = (job.packsKept ? job.kept : job.reduced).pack(width);
    const int64_t termsPerStep =
        job.packsKept ? 1 : divideUp(std::clamp<int64_t>(reduced, 1, width), rowLanes);
    job.parts = Parts::of(job.reduced.count, longestSum / termsPerStep);
  }

  template <class T, class Map, class Combine, class... Sources>
  void run(const Reduction<int64_t, T, Map, Combine, Sources...>& job, T* results) const {
    constexpr int64_t width = packWidth<T, ElementAt<Sources>...>;
    const int64_t lanes = job.packsKept ? width : std::min(width, rowLanes);
    share(job.kept.count, job.parts, std::min(width, job.packed.size), [&](int64_t pack, int64_t part) {
      const auto start = job.kept.at(pack);
      const int64_t used = job.packsKept ? std::min(width, job.packed.rest(start)) : lanes;
      alignas(64) alignas(T) T totals[width];
      T ends = job.identity;
      forEachLane(used, width, [&](int64_t i, int64_t) { totals[i] = job.identity; });

      std::tuple<Stage<ElementAt<Sources>, width>...> stages;
      const int64_t end = std::min(job.reduced.count, (part + 1) * job.parts.length);
      for (int64_t step = part * job.parts.length; step < end; ++step) {
        const auto at = job.reduced.at(step, start);
        const int64_t count = std::min(width, job.packed.rest(at));
        const auto add = [&](const auto*... values) {
          const auto term = [&](int64_t i) { return static_cast<T>(job.map(values[i]...)); };
          // The end of a row stays out of the lanes: a vector load would wait for single stores to them.
          const int64_t inLanes = job.packsKept ? count : count / chunk * chunk;
          forEachLane(inLanes, lanes,
                      [&](int64_t i, int64_t lane) { totals[lane] = job.combine(totals[lane], term(i)); });
          T rest = job.identity;
          for (int64_t i = inLanes; i < count; ++i) rest = job.combine(rest, term(i));
          ends = job.combine(ends, rest);
        };
        [&]<size_t... n>(std::index_sequence<n...>) {
          add(std::get<n>(stages).load(std::get<n>(job.sources) + at[n], job.packed.strides[n], count)...);
        }(std::index_sequence_for<Sources...>{});
      }

      T* to = results + (part * job.results) + start[job.result];
      if (job.packsKept) return store(to, job.packed.strides[job.result], totals, used);
      *to = job.combine(fold<std::min(width, rowLanes)>(totals, job.combine), ends);
    });
  }

  /// Returns how many totals `run` needs room for.
  template <class T, class Combine, class From, class To>
  static int64_t plan(Scan<T, Combine, From, To>& job) {
    const int64_t inner = job.lines.axes[0].size;
    const Method method = methodFor(job, inner);
    const int64_t width = method == Method::inGroups ? 1 : std::min(inner, packWidth<T, From>);
    job.packed = job.lines.pack(width);
    job.slots = job.lines.count * width;
    // Parts cost a second reading, so they are only for lines too few to share out.
    constexpr int64_t manyPacks = 16;
    constexpr int64_t partElements = 1 << 16;
    const bool splits = method != Method::plainly && job.lines.count < manyPacks;
    // Lines that share cache lines are cut together, so that one worker takes all of them.
    const int64_t together = job.linesAreAdjacent() ? std::min(inner, packWidth<T, From>) : 1;
    job.parts = Parts::of(job.along.size, splits ? partElements / together : job.along.size);
    return job.totalCount();
  }

  template <class T, class Combine, class From, class To>
  void run(const Scan<T, Combine, From, To>& job, T* totals) const {
    if (job.parts.count > 1) {
      auto middle = job.ofTotals(totals);
      middle.packed = middle.lines.pack(job.slots / job.lines.count);
      pass<Pass::totals>(job, totals);
      pass<Pass::results>(middle, totals);
    }
    pass<Pass::results>(job, totals);
  }

  /// `bytes` is the size of each access, or 0 to leave that to memcpy.
  template <int bytes, class T>
  void run(Copy<T>& job) const {
    const bool adjacent = std::abs(job.walk.axes[0].strides[0]) < chunk;
    const int64_t width = adjacent ? divideUp<int64_t>(1 << 18, sizeof(T)) : 2 * chunk;
    job.pack(width, 1);
    share(job.walk.count, {}, std::min(width, job.packed.size), [&](int64_t pack, int64_t) {
      const Offsets<2> at = job.walk.at(pack);
      const int64_t count = std::min(width, job.packed.rest(at));
      const T* from = job.from + at[0];
      T* to = job.to + at[1];
      const int64_t fromStride = job.packed.strides[0];
      const int64_t toStride = job.packed.strides[1];
      int64_t i = 0;
      if (fromStride == 1 && toStride == 1) {
        const int64_t together = bytes == 0 ? count : divideUp<int64_t>(bytes, sizeof(T));
        for (; i + together <= count; i += together) std::memcpy(to + i, from + i, together * sizeof(T));
      }
      for (; i < count; ++i) to[i * toStride] = from[i * fromStride];
    });
  }

 private:
  /// How many running totals share a row, and how many terms each total takes before a new one starts.
  static constexpr int64_t rowLanes = 64;
  static constexpr int64_t longestSum = 256;

  /// Calls task(pack, part) for all of both. A step of a part covers `width` elements.
  void share(int64_t packs, const Parts& parts, int64_t width, const auto& task) const {
    const int64_t tasks = packs * parts.count;
    const double cycles = static_cast<double>(tasks) * (20 + (static_cast<double>(parts.length * width) / 2));
    const auto workers = static_cast<int>(std::min<int64_t>(stream_.workersFor(cycles), tasks));
    const auto work = [&](int worker) {
      withBestVectors([&] {
        const int64_t first = tasks * worker / workers;
        const int64_t end = tasks * (worker + 1) / workers;
        for (int64_t number = first, pack = first % packs, part = first / packs; number < end; ++number) {
          task(pack, part);
          if (++pack < packs) continue;
          pack = 0;
          ++part;
        }
      });
    };
    stream_.parallel(
        workers, [](const void* self, int worker) { (*static_cast<decltype(&work)>(self))(worker); }, &work);
  }

  /// Combines the values in pairs.
  template <int64_t count, class T>
  static T fold(const T* values, const auto& combine) {
    if constexpr (count == 1) {
      return values[0];
    } else {
      T pairs[count / 2];
      for (int64_t i = 0; i < count / 2; ++i) pairs[i] = combine(values[i], values[i + (count / 2)]);
      return fold<count / 2>(pairs, combine);
    }
  }

  /// How lines are scanned: adjacent ones in vectors, short ones in a plain loop, and the rest one at a time.
  enum class Method : uint8_t { sideBySide, plainly, inGroups };

  static Method methodFor(const auto& job, int64_t inner) {
    if (job.linesAreAdjacent() && inner >= chunk) return Method::sideBySide;
    return job.along.size < 2 * chunk ? Method::plainly : Method::inGroups;
  }

  template <Pass which, class T, class Combine, class From, class To>
  void pass(const Scan<T, Combine, From, To>& job, T* totals) const {
    const int64_t width = job.slots / job.lines.count;
    const Method method = methodFor(job, job.packed.size);
    share(job.lines.count, job.parts, 2 * width, [&](int64_t pack, int64_t part) {
      const Offsets<2> line = job.lines.at(pack);
      const int64_t first = part * job.parts.length;
      const int64_t end = std::min(job.along.size, first + job.parts.length);
      const auto totalsOf = [&](int64_t number) { return totals + (number * job.slots) + (pack * width); };
      const T* before = which == Pass::results && part > 0 ? totalsOf(part - 1) : nullptr;
      T* after = which == Pass::totals ? totalsOf(part) : nullptr;
      const int64_t count = std::min(width, job.packed.rest(line));
      if (method == Method::plainly) return scanPlainly(job, line, count);
      if (method == Method::inGroups) return scanInGroups<which>(job, line, first, end, before, after);
      if (after != nullptr) std::fill_n(after, width, job.identity);
      scanSideBySide<which>(job, line, count, first, end, before, after);
    });
  }

  template <class T, class Combine, class From, class To>
  static void scanPlainly(const Scan<T, Combine, From, To>& job, const Offsets<2>& first, int64_t count) {
    for (int64_t line = 0; line < count; ++line) {
      const From* from = job.from + first[0] + (line * job.packed.strides[0]);
      To* to = job.to + first[1] + (line * job.packed.strides[1]);
      T total = job.identity;
      if (job.shift == 1) *to = static_cast<To>(total);
      for (int64_t place = job.shift; place < job.along.size; ++place, from += job.along.strides[0]) {
        total = job.combine(total, static_cast<T>(*from));
        to[place * job.along.strides[1]] = static_cast<To>(total);
      }
    }
  }

  // In the next two, `far` is the total of earlier blocks, and `near` that of this one so far.

  /// Groups of a few elements are scanned on their own, so that the processor can overlap them.
  template <Pass which, class T, class Combine, class From, class To>
  static void scanInGroups(const Scan<T, Combine, From, To>& job, const Offsets<2>& line, int64_t place,
                           int64_t end, const T* before, T* after) {
    constexpr int64_t group = 4;
    const auto combine = job.combine;
    const int64_t fromStride = job.along.strides[0];
    const int64_t toStride = job.along.strides[1];
    T far = before != nullptr ? *before : job.identity;
    if (place < job.shift) {
      if (which == Pass::results) job.to[line[1]] = static_cast<To>(far);
      ++place;
    }
    const From* from = job.from + line[0] + ((place - job.shift) * fromStride);
    To* to = job.to + line[1] + (place * toStride);
    for (int64_t left = end - place; left > 0; left -= longestSum) {
      T near = job.identity;
      const auto advance = [&]<int64_t... i>(std::integer_sequence<int64_t, 0, i...>) {
        const T start = combine(far, near);
        T own = static_cast<T>(from[0]);
        const T prefixes[] = {own, (own = combine(own, static_cast<T>(from[i * fromStride])))...};
        if constexpr (which == Pass::results) {
          to[0] = static_cast<To>(combine(start, prefixes[0]));
          ((to[i * toStride] = static_cast<To>(combine(start, prefixes[i]))), ...);
        }
        near = combine(near, own);
        from += std::ssize(prefixes) * fromStride;
        to += std::ssize(prefixes) * toStride;
      };
      int64_t count = std::min(left, +longestSum);
      for (; count >= group; count -= group) advance(std::make_integer_sequence<int64_t, group>{});
      for (; count > 0; --count) advance(std::make_integer_sequence<int64_t, 1>{});
      far = combine(far, near);
    }
    if (after != nullptr) *after = far;
  }

  template <Pass which, class T, class Combine, class From, class To>
  static void scanSideBySide(const Scan<T, Combine, From, To>& job, const Offsets<2>& line, int64_t count,
                             int64_t place, int64_t end, const T* before, T* after) {
    constexpr int64_t width = packWidth<T, From>;
    const auto each = [&](const auto& action) {
      forEachLane(count, width, [&](int64_t i, int64_t) { action(i); });
    };
    Stage<From, width> stage;
    alignas(64) alignas(T) T far[width], near[width], row[width];  // NOLINT(readability-isolate-declaration)
    each([&](int64_t i) { far[i] = before != nullptr ? before[i] : job.identity; });
    while (place < end) {
      each([&](int64_t i) { near[i] = job.identity; });
      for (const int64_t stop = std::min(end, place + longestSum); place < stop; ++place) {
        if (place >= job.shift) {
          const From* values =
              stage.load(job.from + job.along.step(line, place - job.shift)[0], job.packed.strides[0], count);
          each([&](int64_t i) { near[i] = job.combine(near[i], static_cast<T>(values[i])); });
        }
        if (which == Pass::totals) continue;
        each([&](int64_t i) { row[i] = job.combine(far[i], near[i]); });
        store(job.to + job.along.step(line, place)[1], job.packed.strides[1], row, count);
      }
      each([&](int64_t i) { far[i] = job.combine(far[i], near[i]); });
    }
    if (after != nullptr) store(after, 1, far, count);
  }

  Stream& stream_;
};

}  // namespace trestle::primitives::detail
