#pragma once

namespace trestle {

/// Winograd's convolutions are Toom-Cook at 0, infinity, and plus and minus these. Near reciprocals lose
/// several times fewer digits than the usual 1 and 2, and these are exact in binary.
constexpr float nearWinogradPoint = 0.625F;
constexpr float farWinogradPoint = 1.5F;

}  // namespace trestle
