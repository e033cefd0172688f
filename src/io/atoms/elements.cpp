#include "io/atoms/elements.h"

#include <array>
#include <string>
#include <unordered_map>

#include <c10/util/Exception.h>

#include "offgrid/io/extxyz.h"

#include "io/text.h"

namespace offgrid::io {

std::string_view element_symbol(int64_t z) {
  static constexpr std::array<std::string_view, kLastElement + 1> kSymbols{
      "X",  "H",  "He", "Li", "Be", "B",  "C",  "N",  "O",  "F",  "Ne", "Na", "Mg", "Al", "Si",
      "P",  "S",  "Cl", "Ar", "K",  "Ca", "Sc", "Ti", "V",  "Cr", "Mn", "Fe", "Co", "Ni", "Cu",
      "Zn", "Ga", "Ge", "As", "Se", "Br", "Kr", "Rb", "Sr", "Y",  "Zr", "Nb", "Mo", "Tc", "Ru",
      "Rh", "Pd", "Ag", "Cd", "In", "Sn", "Sb", "Te", "I",  "Xe", "Cs", "Ba", "La", "Ce", "Pr",
      "Nd", "Pm", "Sm", "Eu", "Gd", "Tb", "Dy", "Ho", "Er", "Tm", "Yb", "Lu", "Hf", "Ta", "W",
      "Re", "Os", "Ir", "Pt", "Au", "Hg", "Tl", "Pb", "Bi", "Po", "At", "Rn", "Fr", "Ra", "Ac",
      "Th", "Pa", "U",  "Np", "Pu", "Am", "Cm", "Bk", "Cf", "Es", "Fm", "Md", "No", "Lr", "Rf",
      "Db", "Sg", "Bh", "Hs", "Mt", "Ds", "Rg", "Cn", "Nh", "Fl", "Mc", "Lv", "Ts", "Og"};
  TORCH_CHECK(z >= 0 && z <= kLastElement, "there is no element with the atomic number ", z);
  return kSymbols.at(z);
}

// IUPAC's values of 2013, to seven digits.
double atomic_mass(int64_t z) {
  static constexpr std::array kMasses{
      1.008,    4.002602, 6.94,     9.012183, 10.81,    12.011,   14.007,   15.999,   18.9984,
      20.1797,  22.98977, 24.305,   26.98154, 28.085,   30.97376, 32.06,    35.45,    39.948,
      39.0983,  40.078,   44.95591, 47.867,   50.9415,  51.9961,  54.93804, 55.845,   58.93319,
      58.6934,  63.546,   65.38,    69.723,   72.63,    74.92159, 78.971,   79.904,   83.798,
      85.4678,  87.62,    88.90584, 91.224,   92.90637, 95.95,    97.90721, 101.07,   102.9055,
      106.42,   107.8682, 112.414,  114.818,  118.71,   121.76,   127.6,    126.9045, 131.293,
      132.9055, 137.327,  138.9055, 140.116,  140.9077, 144.242,  144.9128, 150.36,   151.964,
      157.25,   158.9254, 162.5,    164.9303, 167.259,  168.9342, 173.054,  174.9668, 178.49,
      180.9479, 183.84,   186.207,  190.23,   192.217,  195.084,  196.9666, 200.592,  204.38,
      207.2,    208.9804, 208.9824, 209.9872, 222.0176, 223.0197, 226.0254, 227.0277, 232.0377,
      231.0359, 238.0289, 237.0482, 244.0642, 243.0614, 247.0703, 247.0703, 251.0796, 252.083};
  TORCH_CHECK(z >= 1 && z <= std::ssize(kMasses), "no mass is known for the atomic number ", z);
  return kMasses.at(z - 1);
}

std::optional<int64_t> atomic_number(std::string_view species) {
  static const auto numbers = [] {
    std::unordered_map<std::string, int64_t> all;
    for (int64_t z = 0; z <= kLastElement; ++z) {
      all.emplace(lower_case(element_symbol(z)), z);
      all.emplace(std::to_string(z), z);
    }
    return all;
  }();
  const auto found = numbers.find(lower_case(species));
  return found != numbers.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace offgrid::io
