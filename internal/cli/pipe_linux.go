package cli

import (
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

type pipeDescriptor int

func watchPipe(out io.Writer) pipe {
	f, ok := out.(*os.File)
	if !ok {
		return nil
	}
	if info, err := f.Stat(); err != nil || info.Mode()&fs.ModeNamedPipe == 0 {
		return nil
	}
	return pipeDescriptor(f.Fd())
}

func (fd pipeDescriptor) unread() bool {
	n, err := unix.IoctlGetUint32(int(fd), unix.TIOCINQ) // FIONREAD
	return err == nil && n > 0
}

func (fd pipeDescriptor) abandoned(wait time.Duration) bool {
	polled, timeout := []unix.PollFd{{Fd: int32(fd)}}, unix.NsecToTimespec(int64(wait))
	_, err := unix.Ppoll(polled, &timeout, nil)
	return err == nil && polled[0].Revents&unix.POLLERR != 0
}
