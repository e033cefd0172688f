// A wgmma's accumulator in inline PTX, which cannot take an array. For N columns, OFFGRID_ACC_N
// binds the N / 8 tiles of `acc` as the first operands, and OFFGRID_NAMES_N lists them in the
// instruction.
#pragma once

// NOLINTBEGIN(bugprone-macro-parentheses): pieces of asm
#define OFFGRID_TILE(n) \
  "+f"(acc[n].lane[0]), "+f"(acc[n].lane[1]), "+f"(acc[n].lane[2]), "+f"(acc[n].lane[3])
#define OFFGRID_ACC_24 OFFGRID_TILE(0), OFFGRID_TILE(1), OFFGRID_TILE(2)
#define OFFGRID_ACC_32 OFFGRID_ACC_24, OFFGRID_TILE(3)
#define OFFGRID_ACC_48 OFFGRID_ACC_32, OFFGRID_TILE(4), OFFGRID_TILE(5)
#define OFFGRID_ACC_64 OFFGRID_ACC_48, OFFGRID_TILE(6), OFFGRID_TILE(7)
#define OFFGRID_ACC_72 OFFGRID_ACC_64, OFFGRID_TILE(8)
#define OFFGRID_ACC_96 OFFGRID_ACC_72, OFFGRID_TILE(9), OFFGRID_TILE(10), OFFGRID_TILE(11)
#define OFFGRID_ACC_128 \
  OFFGRID_ACC_96, OFFGRID_TILE(12), OFFGRID_TILE(13), OFFGRID_TILE(14), OFFGRID_TILE(15)
#define OFFGRID_ACC_136 OFFGRID_ACC_128, OFFGRID_TILE(16)
#define OFFGRID_ACC_144 OFFGRID_ACC_136, OFFGRID_TILE(17)
// NOLINTEND(bugprone-macro-parentheses)

#define OFFGRID_NAMES_24 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11"
#define OFFGRID_NAMES_32 OFFGRID_NAMES_24 ", %12, %13, %14, %15"
#define OFFGRID_NAMES_48 OFFGRID_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OFFGRID_NAMES_64 OFFGRID_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OFFGRID_NAMES_72 OFFGRID_NAMES_64 ", %32, %33, %34, %35"
#define OFFGRID_NAMES_96 \
  OFFGRID_NAMES_72 ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OFFGRID_NAMES_128 \
  OFFGRID_NAMES_96        \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OFFGRID_NAMES_136 OFFGRID_NAMES_128 ", %64, %65, %66, %67"
#define OFFGRID_NAMES_144 OFFGRID_NAMES_136 ", %68, %69, %70, %71"
