#!/bin/sh
umount "$NMZ_WORKING_DIR/mount"
