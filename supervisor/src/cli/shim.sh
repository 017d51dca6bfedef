#!/bin/sh
# loopwarden shim
supervisor=@SUPERVISOR@ name=@NAME@ policy=@POLICY@ real=

# Find the first program of this name on PATH that is not a shim. Keep its path unresolved: launchers match on the name.
rest=$PATH:
while [ -n "$rest" ] && [ -z "$real" ]; do
    folder=${rest%%:*} rest=${rest#*:} mark=
    file=${folder:-.}/$name
    if [ -f "$file" ] && [ -x "$file" ]; then
        { read -r mark && read -r mark; } 2>/dev/null <"$file"
        [ "$mark" = '# loopwarden shim' ] || real=$file
    fi
done
if [ -z "$real" ]; then
    echo "loopwarden: there is no $name on PATH besides its shim" >&2
    exit 127
fi
if [ -x "$supervisor" ]; then
    exec "$supervisor" run --shim ${policy:+"$policy"} -- "$real" "$@"
fi
echo "loopwarden: $supervisor is gone, so $name runs unsupervised" >&2
exec "$real" "$@"
