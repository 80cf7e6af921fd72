# shellcheck shell=sh
# Reads what another tool has installed, and changes nothing. Each line of output is one field in base64.
MAX_FILE_BYTES=1048576
MAX_FILE_COUNT=1000

encode_field() {
    base64 -w 0
    echo
}

# Prints the path and the contents of each regular file among the arguments, or under one that ends in a slash.
print_files() {
    file_count=0
    for path; do
        case $path in
        # find fails on a symlink loop, after it has listed every file.
        */) [ ! -d "$path" ] || find -L "$path" -type f || true ;;
        *) [ ! -f "$path" ] || printf '%s\n' "$path" ;;
        esac
    done | while IFS= read -r file; do
        [ $((file_count += 1)) -le $MAX_FILE_COUNT ] ||
            fail "the cluster's components mount more than $MAX_FILE_COUNT files, such as $file" "mount only the files that they need"
        [ "$(stat -L -c %s "$file")" -le $MAX_FILE_BYTES ] ||
            fail "$file is larger than 1 MiB, and a component of the cluster can read it" "move it out of that directory"
        printf %s "$file" | encode_field
        encode_field <"$file"
    done
}

# Prints each symlink to a directory under those arguments that are directories.
print_directory_links() {
    for path; do
        [ ! -d "$path" ] || find -H "$path" -type l
    done | while IFS= read -r link; do
        [ ! -d "$link" ] || printf %s "$link" | encode_field
    done
}

# Prints the command line, environment, user and drop-ins of the unit $1, and the output of its binary for the
# remaining arguments. Prints nothing if the unit has no process.
print_process() {
    unit=$1
    shift
    pid=$(systemctl show --value -p MainPID "$unit")
    [ "${pid:-0}" != 0 ] || return 0
    encode_field <"/proc/$pid/cmdline"
    encode_field <"/proc/$pid/environ"
    stat -c %u "/proc/$pid" | encode_field
    systemctl show --value -p DropInPaths "$unit" | encode_field
    { [ $# = 0 ] || timeout 20 "/proc/$pid/exe" "$@" 2>/dev/null; } | encode_field
}
