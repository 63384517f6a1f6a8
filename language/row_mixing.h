#pragma once

#include <string>

namespace trestle {

class Network;

/// For a network that takes 1:1:T ids: the first layer in which a row depends on another, or on its place,
/// other than through a Decoding. Empty if there is none, and the network can be traced for its newest rows
/// alone.
std::string findRowMixing(Network& network);

}  // namespace trestle
