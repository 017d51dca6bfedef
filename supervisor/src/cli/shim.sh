#!/bin/sh
# loopwarden shim
supervisor=@SUPERVISOR@ name=@NAME@ policy=@POLICY@ real=

# The first of that name on PATH that is no shim. Its path stays unresolved, since launchers know it by its name.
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
