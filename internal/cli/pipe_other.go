//go:build !linux

package cli

import "io"

func watchPipe(io.Writer) pipe { return nil }
