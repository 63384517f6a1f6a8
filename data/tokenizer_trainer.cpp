#include "data/tokenizer_trainer.h"

#include <algorithm>
#include <queue>
#include <unordered_set>

#include "data/merges.h"
#include "formats/utf8.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr const char* usualPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
/// A long run of one character would otherwise spend the vocabulary on ever longer tokens.
constexpr size_t longestToken = 256;

/// Every distinct word as a list of tokens, and where each pair of neighbours is, so that a merge costs only
/// as much as the places that it changes.
class Pairs {
 public:
  void addWord(std::string_view word, int64_t count) {
    const auto first = static_cast<int32_t>(symbols_.size());
    for (int32_t at = first; const char byte : word) {
      symbols_.push_back({static_cast<unsigned char>(byte), at == first ? Symbol::none : at - 1, at + 1});
      ++at;
    }
    symbols_.back().next = Symbol::none;
    weights_.resize(symbols_.size(), count);
    for (int32_t at = first; at < std::ssize(symbols_); ++at) tally(at, 1);
  }

  /// The most frequent pair that has not been taken before, if it comes twice.
  std::optional<std::pair<TokenId, TokenId>> takeBest() {
    for (const uint64_t key : std::exchange(fresh_, {})) queue_.emplace(pairs_[key].count, ~key);
    // Once in the queue a pair can only become rarer, so its count is corrected when it reaches the top.
    while (!queue_.empty() && queue_.top().first >= 2) {
      const auto [queued, order] = queue_.top();
      queue_.pop();
      const int64_t count = pairs_[~order].count;
      if (count == queued)
        return std::pair(static_cast<TokenId>(~order >> 32U), static_cast<TokenId>(~order));
      queue_.emplace(count, order);
    }
    return std::nullopt;
  }

  void merge(const TokenizerSpec::Merge& merge) {
    std::vector<int32_t> places = std::move(pairs_[pairKey(merge.left, merge.right)].places);
    std::ranges::sort(places);
    for (const int32_t at : places) {
      const Symbol left = symbols_[at];
      if (left.id != merge.left || left.next == Symbol::none || symbols_[left.next].id != merge.right)
        continue;
      for (const int32_t changed : {left.previous, at, left.next}) tally(changed, -1);
      joinSymbols(symbols_, at, merge.result);
      for (const int32_t changed : {left.previous, at}) tally(changed, 1);
    }
  }

 private:
  struct Pair {
    int64_t count = 0;
    /// Of the left token. It may since have changed.
    std::vector<int32_t> places;
  };

  /// Counts the pair that starts at a place in or out.
  void tally(int32_t at, int sign) {
    if (at == Symbol::none || symbols_[at].next == Symbol::none) return;
    const auto [entry, isNew] = pairs_.try_emplace(pairKey(symbols_[at].id, symbols_[symbols_[at].next].id));
    if (isNew) fresh_.push_back(entry->first);
    entry->second.count += sign * weights_[at];
    if (sign > 0) entry->second.places.push_back(at);
  }

  std::vector<Symbol> symbols_;
  /// How often each symbol's word comes.
  std::vector<int64_t> weights_;
  std::unordered_map<uint64_t, Pair> pairs_;
  /// Not yet in the queue.
  std::vector<uint64_t> fresh_;
  /// A count, and the complement of the key.
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;
};

}  // namespace

TokenizerTrainer::TokenizerTrainer(int64_t size, const std::vector<std::string>& moreSpecials,
                                   const std::string& pattern)
    : size_(size), start_(Tokenizer::bytes().spec()), pattern_(pattern.empty() ? usualPattern : pattern) {
  start_.patterns = {pattern.empty() ? usualPattern : pattern};
  for (const std::string& text : moreSpecials) {
    if (text.empty() || validUtf8Start(text) != text || std::ranges::count(start_.vocabulary, text) > 0)
      throw InputError("the special token '{}' must be UTF-8, and more than one letter", text);
    if (std::ranges::count(start_.added, text, &TokenizerSpec::Added::text) == 0)
      start_.added.push_back({text});
  }
  const int64_t least = std::ssize(start_.vocabulary) + std::ssize(start_.added);
  if (size < least || size > mostTokens) {
    throw InputError("a vocabulary of {} cannot be; it has from {}, for the bytes and special tokens, to {}",
                     size, least, mostTokens);
  }
}

void TokenizerTrainer::add(std::string_view text) {
  if (const size_t valid = validUtf8Start(text).size(); valid < text.size())
    throw InputError("the text is not UTF-8 at byte {}", valid + 1);
  pattern_.split(text, [&](std::string_view word) {
    if (word.size() == 1) return;
    if (const auto found = counts_.find(word); found != counts_.end()) {
      ++found->second;
      return;
    }
    distinctBytes_ += std::ssize(word);
    if (distinctBytes_ >= INT32_MAX)
      throw InputError("the distinct words pass the limit of 2 GiB; train on a part of the text");
    counts_.emplace(word, 1);
  });
}

Tokenizer TokenizerTrainer::train() const {
  Pairs pairs;
  for (const auto& [word, count] : counts_) pairs.addWord(word, count);
  TokenizerSpec spec = start_;
  std::vector<std::string>& vocabulary = spec.vocabulary;
  std::vector<size_t> lengths(vocabulary.size(), 1);
  // The file gives each spelling one id, and no text may merge into a special token.
  std::unordered_set<std::string> taken;
  for (const TokenizerSpec::Added& token : spec.added) taken.insert(token.text);
  while (std::ssize(vocabulary) + std::ssize(spec.added) < size_) {
    const auto best = pairs.takeBest();
    if (!best) break;
    const auto [left, right] = *best;
    std::string spelling = vocabulary[left] + vocabulary[right];
    if (lengths[left] + lengths[right] > longestToken || !taken.insert(spelling).second) continue;
    spec.merges.push_back({left, right, static_cast<TokenId>(vocabulary.size())});
    vocabulary.push_back(std::move(spelling));
    lengths.push_back(lengths[left] + lengths[right]);
    pairs.merge(spec.merges.back());
  }
  for (auto id = static_cast<TokenId>(vocabulary.size()); TokenizerSpec::Added& token : spec.added)
    token.id = id++;
  return Tokenizer(std::move(spec));
}

}  // namespace trestle
