package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/ferrymq/ferry/transport/realm/server"
)

type serveFlags struct {
	listen, dataDir, configFile, logLevel string
	inMemory, allowUnauthenticated        bool
	certificate                           certificateFlags
}

func (a *app) serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:        "serve",
		SuggestFor: []string{"start", "run", "broker"},
		Short:      "Run a realm server",
		Long: `Run a realm server, until it is interrupted.

Its URL goes to standard output once it takes connections. Its log goes to
standard error, as JSON unless that is a terminal. Authentication is set up in
the --config file; without it, the server listens only on loopback.`,
		Example: `  ferry serve
  ferry serve --listen 127.0.0.1:0 --in-memory
  ferry serve --listen :17352 --data /var/lib/ferry --config ferry.json \
      --tls-cert cert.pem --tls-key key.pem`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.serve(cmd.Context(), f) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.listen, "listen", server.DefaultAddress, "the `HOST:PORT` to listen on; port 0 picks a free one")
	flags.StringVar(&f.dataDir, "data", "", "store messages in this `DIR` (default ./"+server.DefaultDataDir+")")
	flags.BoolVar(&f.inMemory, "in-memory", false, "store nothing: all is lost when the server stops")
	flags.StringVar(&f.configFile, "config", "", "read authentication and limits from this JSON `FILE`")
	flags.BoolVar(&f.allowUnauthenticated, "allow-unauthenticated", false, "serve other machines although authentication is off")
	flags.StringVar(&f.logLevel, "log-level", "info", "the lowest `LEVEL` to log: debug, info, warn or error")
	f.certificate.register(cmd)
	completeFiles(cmd, "config", "data")
	completeWords(cmd, "log-level", "debug", "info", "warn", "error")
	return cmd
}

// serverConfig is the configuration file, overridden by the flags.
func (a *app) serverConfig(f serveFlags) (config server.Config, err error) {
	if f.inMemory && f.dataDir != "" {
		return config, usagef("--in-memory stores nothing, so it takes no --data")
	}
	if f.configFile != "" {
		if config, err = server.LoadConfig(f.configFile); err != nil {
			return config, withCode(ExitUsage, err)
		}
	}
	certificate, err := f.certificate.load()
	if err != nil {
		return config, err
	}
	config.TLS = cmp.Or(certificate, config.TLS)
	config.AllowUnauthenticated = config.AllowUnauthenticated || f.allowUnauthenticated
	if config.InMemory = f.inMemory; !f.inMemory {
		// In full, so that the log says where the messages are.
		if config.DataDir, err = filepath.Abs(cmp.Or(f.dataDir, server.DefaultDataDir)); err != nil {
			return config, err
		}
	}
	config.Logger, err = a.serverLogger(f.logLevel)
	return config, err
}

func (a *app) serverLogger(levelName string) (*zap.Logger, error) {
	level, err := zapcore.ParseLevel(levelName)
	if err != nil {
		return nil, usagef("--log-level is one of debug, info, warn and error")
	}
	if a.quiet {
		level = max(level, zap.WarnLevel)
	}
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(format)
	if a.StderrTerminal && !a.json {
		encoder = zapcore.NewConsoleEncoder(format)
	}
	core := zapcore.NewCore(encoder, zapcore.AddSync(logWriter{&a.console}), level)
	return zap.New(zapcore.NewSamplerWithOptions(core, time.Second, 100, 100)), nil
}

// A logWriter writes log entries to the console. Clients choose some of their
// text, and zap escapes only the ASCII control characters in it.
type logWriter struct{ *console }

func (w logWriter) Write(entry []byte) (int, error) {
	w.replaceProgress(string(escapeJSON(entry)), false)
	return len(entry), nil
}

func (a *app) serve(ctx context.Context, f serveFlags) error {
	config, err := a.serverConfig(f)
	if err != nil {
		return err
	}
	listener, err := config.Listen(f.listen)
	if err != nil {
		return explainListen(err, f.listen)
	}
	defer listener.Close()
	stop := a.busy("opening the store")
	s, err := server.New(config)
	stop()
	if _, unusable := errors.AsType[*fs.PathError](err); unusable {
		return explain(err, "--data takes a directory that this user may create or write to")
	} else if err != nil {
		return err
	}
	if config.InMemory {
		config.Logger.Warn("storing nothing: all messages are lost when the server stops")
	} else {
		config.Logger.Info("store open", zap.String("dir", config.DataDir))
	}
	served := make(chan error, 1)
	go func() { served <- s.Serve(listener) }()

	url := serverURL(listener.Addr(), config.TLS != nil)
	if err = a.result(object{{"url", url}}.with(field{"data", config.DataDir}), "listening on %s", url); err == nil {
		select {
		case <-ctx.Done():
		case err = <-served:
			return errors.Join(err, s.Shutdown(context.WithoutCancel(ctx)))
		}
	}
	err = cmp.Or(err, s.Shutdown(context.WithoutCancel(ctx))) // the server bounds its own drain
	return cmp.Or(err, <-served)
}

func explainListen(err error, address string) error {
	_, isBind := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, server.ErrExposed):
		return explain(withCode(ExitUsage, fmt.Errorf("%s is open to other machines, and authentication is off", address)),
			"set auth.enabled in a --config file, or give --allow-unauthenticated to let anyone in")
	case errors.Is(err, syscall.EADDRINUSE):
		return explain(err, "another server may be running; stop it, or choose another port with --listen")
	case isBind:
		return err
	}
	return usagef("--listen takes HOST:PORT, such as %s: %w", server.DefaultAddress, cmp.Or(errors.Unwrap(err), err))
}

// serverURL is how a client on this machine reaches a listener.
func serverURL(address net.Addr, secure bool) string {
	hostPort := address.String()
	if tcp, ok := address.(*net.TCPAddr); ok && tcp.IP.IsUnspecified() {
		hostPort = net.JoinHostPort("localhost", strconv.Itoa(tcp.Port))
	}
	if secure {
		return "realms://" + hostPort
	}
	return "realm://" + hostPort
}
