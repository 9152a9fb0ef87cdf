cmake_minimum_required(VERSION 3.19)
project(clamp C)
add_library(clamp SHARED clamp.c)
