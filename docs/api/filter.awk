# Prepares a public header for Doxygen, so that the headers need no comments that only repeat
# libtorch's conventions. It keeps each declaration on its line, for Doxygen's messages.

# The comment at the top of a header describes the file. The pragma makes room for saying so.
FNR == 1 { print "/// \\file"; in_preamble = 1 }
/^#pragma once/ { in_preamble = 0; next }
in_preamble && /^\/\// { $0 = "/" $0 }

# An indented table or formula keeps its columns, as a block of code.
/^\/\/\/   / { $0 = "///  " substr($0, 4) }

# What is "for the library's own use" is hidden, up to the end of its section or its struct.
/^ *\/\/\/.*[Ff]or the library's own use/ { is_hidden = 1; in_class = /^ / }
is_hidden && in_class && /^( private:| protected:|};)/ { is_hidden = 0 }
is_hidden {
  if (!in_class && /^};/) is_hidden = 0
  print ""
  next
}

# A holder becomes the alias that it amounts to.
/^TORCH_MODULE\(/ {
  name = $0
  gsub(/^TORCH_MODULE\(|\);.*/, "", name)
  $0 = "/** Makes and shares a " name "Impl. */ using " name " = torch::nn::ModuleHolder<" name "Impl>;"
}

# What every module has in common gets one description, unless the header has its own.
!has_comment && /^  [A-Za-z0-9]+(Options options|Config config);$/ {
  $0 = $0 " ///< What the module was built with. A later change does not rebuild it."
}
!has_comment && /^  explicit [A-Za-z0-9]+\((const )?[A-Za-z0-9:]+(Options|Config)&? (options|config)_?( = [^,]*)?\)/ {
  $0 = "/** Builds the module that the argument describes. */" $0
}
!has_comment && /^  (explicit )?[A-Za-z0-9]+Options\(/ {
  $0 = "/** Sets the options of the same names. */" $0
}

{
  has_comment = /^ *\/\// && !/@}/
  print
}
