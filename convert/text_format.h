#pragma once

#include "data/profile.h"
#include "data/tokenizer.h"

namespace trestle {

/// Returns the profile's tokenizer. A model that was trained here gets the tokens that start and end its
/// text, so that other programs do that as we do.
inline Tokenizer completeForExport(FieldProfile& profile) {
  Tokenizer tokenizer(tokenizerFromJson(profile.names.tokenizer));
  TextFormat& format = profile.text;
  if (const std::optional<TokenId> bos = tokenizer.bos(); bos && format.endTokens.empty()) {
    format.bosToken = format.eosToken = tokenizer.decode(std::array{*bos});
    format.endTokens = {*bos};
    if (const std::optional<TokenId> turnEnd = tokenizer.find(turnEndToken))
      format.endTokens.push_back(*turnEnd);
  }
  return tokenizer;
}

}  // namespace trestle
