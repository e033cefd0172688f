// Collects the text of warnings, under a c10::WarningUtils::WarningHandlerGuard.
#pragma once

#include <string>

#include <c10/util/Exception.h>

namespace offgrid::test {

class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg(); }

  std::string text;
};

}  // namespace offgrid::test
