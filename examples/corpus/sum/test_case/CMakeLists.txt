cmake_minimum_required(VERSION 3.19)
project(sum C)
add_executable(driver sum.c)
