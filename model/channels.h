// Which slices of which weights stand or fall together when a model loses channels.
#pragma once

#include "model/network.h"

namespace trestle {

/// A channel is a filter or a unit, together with those that it is added to or multiplied by.
struct Channels {
  /// The channel of each slice along an axis of a weight.
  struct Cut {
    const Weight* weight;
    int axis;
    std::vector<int64_t> channels;
  };
  /// A layer's key that counts these channels.
  struct Count {
    int layer;
    std::string key;
    std::vector<int64_t> channels;
  };

  /// The channels of the `spared` layers are not removable.
  Channels(Network& network, const std::vector<int>& spared);

  /// Channels are numbered below this, with gaps.
  int64_t limit = 0;
  /// The removable ones. Those of a group come from the same layers.
  std::vector<std::vector<int64_t>> groups;
  std::vector<Cut> cuts;
  std::vector<Count> counts;
  /// By layer: the `axis` that it has now, where the default would change with the number of channels.
  std::map<int, int> axes;
};

}  // namespace trestle
