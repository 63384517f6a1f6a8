#pragma once

#include <list>

#include "engine/call.h"
#include "engine/plugin/trestle_plugin.h"

namespace trestle {

/// A Call as a plugin sees it, with all the memory that points into.
class CallView {
 public:
  explicit CallView(Call call);
  CallView(const CallView&) = delete;
  CallView& operator=(const CallView&) = delete;
  ~CallView() = default;

  TrestleCall* get() { return &view_; }
  /// The call behind a view, with the layouts that the view has now. Throws if a claim broke them.
  static Call callOf(const TrestleCall& view);
  /// Gives the view the layouts of `call`.
  static void setLayouts(TrestleCall& view, const Call& call);

 private:
  /// Stores the values for as long as the view lives.
  template <class T>
  T* keep(std::vector<T> values);
  TrestleExpression expression(const Expr& expr);
  const TrestleLoop* loop();

  Call call_;
  TrestleCall view_{};
  std::list<CallView> parts_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace trestle
