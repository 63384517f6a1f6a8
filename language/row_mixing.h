#pragma once

#include <set>
#include <string>

namespace trestle {

class Network;

/// For a network whose `input` is 1:1:T ids: the first layer in which a row depends on another, or on its
/// place, other than through a Decoding. Empty if there is none, and the network can be traced for its newest
/// rows alone.
std::string findRowMixing(Network& network, size_t input = 0, const std::set<std::string>& bystanders = {});

}  // namespace trestle
