// Which of a graph's constants are weights. ONNX does not say: a mask is an initializer just as a filter is.
#pragma once

#include <set>

#include "convert/onnx/document.h"

namespace trestle::onnx {

/// From the names of constants to names that are fit for weights. The graph must be pruned and supported.
std::map<std::string, std::string> findWeights(const Graph& graph);
/// The constants that are just the mean or the variance of one batch norm.
std::set<std::string> findStatistics(const Graph& graph);

/// In lower case, with '_' for what cannot be in the name of a layer or a weight, and not among `taken`,
/// which it joins.
std::string plainName(std::string_view name, std::set<std::string>& taken);

}  // namespace trestle::onnx
